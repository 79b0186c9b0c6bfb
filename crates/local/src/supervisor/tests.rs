//! A real daemon with shell scripts for units. Dropping its runtime stands for killing it.

use std::fs;
use std::time::Duration;

use hostel_testkit::eventually;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::runtime::{Builder, Runtime};

use super::keeper::delay_before_restart;
use super::process::Identity;
use super::*;

struct Scene {
    home: Home,
    daemon: Option<Runtime>,
    _directory: tempfile::TempDir,
}

impl Scene {
    /// The home is too long for a socket address.
    async fn start() -> (Self, Supervisor) {
        let directory = tempfile::tempdir().unwrap();
        let home = Home::at(directory.path().join("long".repeat(40))).unwrap();
        let mut scene = Self {
            home,
            daemon: None,
            _directory: directory,
        };
        let supervisor = scene.start_daemon().await;
        (scene, supervisor)
    }

    async fn start_daemon(&mut self) -> Supervisor {
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        runtime.spawn(serve(self.home.clone()));
        self.daemon = Some(runtime);
        eventually("the daemon", || async {
            Supervisor::connect(&self.home).await.unwrap()
        })
        .await
    }

    async fn kill_daemon(&mut self) {
        let runtime = self.daemon.take();
        tokio::task::spawn_blocking(|| drop(runtime)).await.unwrap();
    }

    /// `$OUT` names a file in the home.
    fn script(&self, name: &str, script: &str) -> Unit {
        let env = [(
            "OUT".to_owned(),
            self.home.path().join("out").display().to_string(),
        )]
        .into();
        Unit {
            args: vec!["-c".to_owned(), script.to_owned()],
            env,
            ..Unit::new(name, "/bin/sh")
        }
    }

    fn out(&self) -> String {
        fs::read_to_string(self.home.path().join("out")).unwrap_or_default()
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        let cleanup = || {
            Builder::new_current_thread()
                .enable_all()
                .build()
                .unwrap()
                .block_on(stop(&self.home))
                .unwrap();
            self.daemon = None;
        };
        std::thread::scope(|scope| drop(scope.spawn(cleanup)));
    }
}

async fn state_when(
    supervisor: &Supervisor,
    name: &str,
    holds: impl Fn(&UnitState) -> bool,
) -> UnitState {
    eventually(name, || async {
        supervisor.state(name).await.unwrap().filter(&holds)
    })
    .await
}

fn is_alive(state: &UnitState) -> bool {
    Identity::of(state.pid.unwrap()).is_some()
}

fn kill_9(state: &UnitState) {
    kill(
        Pid::from_raw(state.pid.unwrap().cast_signed()),
        Signal::SIGKILL,
    )
    .unwrap();
}

#[tokio::test]
async fn a_unit_restarts_when_it_dies_or_changes_and_at_no_other_time() {
    let (scene, supervisor) = Scene::start().await;
    let mut unit = scene.script("a", "echo started; exec sleep 600");
    let (first, again) =
        tokio::try_join!(supervisor.ensure(&unit), supervisor.ensure(&unit)).unwrap();
    assert!(first.running && first.pid == again.pid);
    state_when(&supervisor, "a", |state| state.log_tail == "started").await;

    kill_9(&first);
    let second = state_when(&supervisor, "a", |state| {
        state.running && state.restarts == 1
    })
    .await;
    assert_eq!(second.last_exit, Some(Exit::Signal(9)));

    unit.revision = "2".to_owned();
    let third = supervisor.ensure(&unit).await.unwrap();
    assert!(is_alive(&third) && !is_alive(&second));

    supervisor.remove("a").await.unwrap();
    supervisor.remove("a").await.unwrap();
    assert!(!is_alive(&third) && !third.log.exists() && Unit::stored(&scene.home).is_empty());
    assert_eq!(supervisor.list().await.unwrap(), []);
}

#[tokio::test]
async fn only_the_chosen_exit_code_brings_a_restart() {
    let (scene, supervisor) = Scene::start().await;
    let script = r#"[ -e "$OUT" ] && exit 1; touch "$OUT"; exit 75"#;
    let unit = Unit {
        restart: Restart::OnExitCode(75),
        ..scene.script("node", script)
    };
    supervisor.ensure(&unit).await.unwrap();
    let dead = state_when(&supervisor, "node", |state| !state.wanted).await;
    assert_eq!((dead.restarts, &dead.last_exit), (1, &Some(Exit::Code(1))));
    assert_eq!(supervisor.ensure(&unit).await.unwrap(), dead);
}

#[tokio::test]
async fn a_killed_daemon_is_succeeded_without_doubling_anything() {
    let (mut scene, supervisor) = Scene::start().await;
    let original = supervisor
        .ensure(&scene.script("a", "exec sleep 600"))
        .await
        .unwrap();
    serve(scene.home.clone()).await.unwrap();
    scene.kill_daemon().await;
    assert!(is_alive(&original) && Supervisor::connect(&scene.home).await.unwrap().is_none());

    assert_eq!(running_units(&scene.home), ["a"]);

    scene.start_daemon().await;
    assert_eq!(
        supervisor.state("a").await.unwrap().unwrap().pid,
        original.pid
    );
    kill_9(&original);
    let restarted = state_when(&supervisor, "a", |state| {
        state.running && state.pid != original.pid
    })
    .await;

    scene.kill_daemon().await;
    stop(&scene.home).await.unwrap();
    assert!(!is_alive(&restarted) && running_units(&scene.home).is_empty());
    assert!(matches!(
        Supervisor::revive(&scene.home).await,
        Err(Error::Stopped)
    ));
}

#[tokio::test]
async fn a_program_that_moved_is_found_by_the_next_daemon() {
    let (mut scene, supervisor) = Scene::start().await;
    for name in ["chosen", "other"] {
        let unit = Unit {
            program: scene.home.path().join("absent"),
            ..scene.script(name, "exec sleep 600")
        };
        supervisor.ensure(&unit).await.unwrap();
    }
    scene.kill_daemon().await;
    repoint(&scene.home, "/bin/sh".as_ref(), |unit| {
        unit.name == "chosen"
    })
    .unwrap();
    scene.start_daemon().await;
    assert_eq!(running_units(&scene.home), ["chosen"]);
}

#[tokio::test]
async fn shutdown_goes_in_order_leaves_nothing_and_is_undone_by_the_next_daemon() {
    let (mut scene, supervisor) = Scene::start().await;
    let mut states = Vec::new();
    for (name, stop_order) in [("a", 2), ("b", 1)] {
        let script =
            format!(r#"trap 'echo {name} >>"$OUT"; exit' TERM; sleep 600 & echo $!; wait"#);
        supervisor
            .ensure(&Unit {
                stop_order,
                ..scene.script(name, &script)
            })
            .await
            .unwrap();
        states.push(state_when(&supervisor, name, |state| !state.log_tail.is_empty()).await);
    }
    let stubborn = scene.script("c", "trap '' TERM; echo $$; exec sleep 600");
    supervisor
        .ensure(&Unit {
            stop_timeout_seconds: 0,
            ..stubborn
        })
        .await
        .unwrap();
    states.push(state_when(&supervisor, "c", |state| !state.log_tail.is_empty()).await);

    supervisor.shutdown().await.unwrap();
    assert_eq!(scene.out(), "b\na\n");
    for state in &states {
        assert!(!is_alive(state));
        let helper = state.log_tail.parse().unwrap();
        eventually("the unit's children to end", || async {
            Identity::of(helper).is_none().then_some(())
        })
        .await;
    }

    scene.kill_daemon().await;
    let resumed = scene.start_daemon().await.list().await.unwrap();
    assert_eq!(resumed.iter().filter(|state| state.running).count(), 3);
}

#[tokio::test]
async fn deleting_the_home_stops_its_processes() {
    let (scene, supervisor) = Scene::start().await;
    let state = supervisor
        .ensure(&scene.script("a", "exec sleep 600"))
        .await
        .unwrap();
    fs::remove_dir_all(scene.home.path()).unwrap();
    eventually("the unit to stop", || async {
        (!is_alive(&state)).then_some(())
    })
    .await;
}

#[tokio::test]
async fn bad_units_are_explained() {
    let (scene, supervisor) = Scene::start().await;
    let missing = supervisor
        .ensure(&Unit::new("a", scene.home.path().join("absent")))
        .await
        .unwrap();
    assert!(
        !missing.running
            && missing
                .last_exit
                .unwrap()
                .to_string()
                .contains("absent: No such file")
    );
    for name in ["", "../a", "supervisor"] {
        assert!(
            supervisor
                .remove(name)
                .await
                .unwrap_err()
                .to_string()
                .contains("cannot name a process")
        );
    }
}

#[tokio::test]
async fn a_daemon_that_cannot_start_is_reported() {
    let directory = tempfile::tempdir().unwrap();
    let started =
        Supervisor::ensure_running_with(&Home::at(directory.path()).unwrap(), "/bin/false").await;
    assert!(matches!(started, Err(Error::NotStarted(_))));
}

#[test]
fn a_long_log_is_cut_and_can_still_be_written() {
    use std::io::Write;
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("a.b.log");
    let mut file = log::open(&path).unwrap();
    file.set_len(2 * log::MAX_BYTES).unwrap();
    log::trim(&path);
    file.write_all(b"more\n").unwrap();
    assert_eq!(log::tail(&path), "more");
    assert_eq!(
        directory.path().join("a.b.log.1").metadata().unwrap().len(),
        log::MAX_BYTES
    );
}

#[test]
fn back_off_doubles_to_a_limit_and_ends_after_a_steady_run() {
    let after = |ran_for, previous| {
        delay_before_restart(Restart::Always, &Exit::Code(1), ran_for, previous)
    };
    let delays = std::iter::successors(Some(Duration::ZERO), |&previous| {
        after(Duration::ZERO, previous)
    });
    let delays: Vec<u128> = delays.take(10).map(|delay| delay.as_millis()).collect();
    assert_eq!(
        delays,
        [0, 100, 200, 400, 800, 1600, 3200, 6400, 10_000, 10_000]
    );
    assert_eq!(
        after(Duration::from_secs(60), Duration::from_secs(10)),
        Some(Duration::ZERO)
    );
}

#[tokio::test]
async fn the_supervisors_own_files_are_put_back_and_nothing_stops() {
    let (mut scene, supervisor) = Scene::start().await;
    let unit = scene.script("a", "exec sleep 600");
    let state = supervisor.ensure(&unit).await.unwrap();
    fs::remove_dir_all(directory(&scene.home)).unwrap();
    eventually("the files to be back", || async {
        assert!(is_alive(&state));
        (running_units(&scene.home) == ["a"]).then_some(())
    })
    .await;
    assert_eq!(supervisor.list().await.unwrap()[0].pid, state.pid);
    scene.kill_daemon().await;
    let adopted = scene.start_daemon().await.list().await.unwrap();
    assert_eq!(adopted[0].pid, state.pid);
}
