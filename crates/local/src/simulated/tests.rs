//! The provider's side, with machines that never get as far as an API server.

use std::{fs, future::pending, os::unix::fs::PermissionsExt};

use hostel_testkit::eventually;
use serde_json::json;
use tempfile::TempDir;

use super::*;

/// Notes each fetch, which then waits for ever unless the user data is `refused`.
#[derive(Default)]
struct Fetches(Mutex<Vec<String>>);

#[async_trait]
impl Software for Fetches {
    async fn fetch(&self, user_data: &[u8]) -> Result<Image, String> {
        self.0
            .lock()
            .push(String::from_utf8_lossy(user_data).into_owned());
        if user_data == b"refused" {
            Err("status 401".to_owned())
        } else {
            pending().await
        }
    }

    async fn run(&self, _: Connection, _: PaperMachine) {}
}

fn provider(home: &TempDir) -> (SimulatedProvider, Arc<Fetches>) {
    let fetches = Arc::new(Fetches::default());
    (
        SimulatedProvider::new(&Home::at(home.path()).unwrap(), fetches.clone()),
        fetches,
    )
}

fn request(name: &str) -> MachineRequest {
    let id = MachineId {
        namespace: "n".into(),
        name: name.into(),
        uid: "u".into(),
    };
    MachineRequest {
        id,
        spec: json!({"simulated": true}),
        user_data: name.into(),
        provisioned: false,
    }
}

fn files(home: &TempDir) -> Vec<PathBuf> {
    fs::read_dir(home.path().join("simulated"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

#[tokio::test]
async fn a_machine_is_made_once_resumes_and_leaves_nothing() {
    let (home, request) = (tempfile::tempdir().unwrap(), request("a"));
    let (first, _) = provider(&home);
    assert_eq!(first.ensure(&request).await, first.ensure(&request).await);
    let [file] = &files(&home)[..] else {
        panic!("{:?}", files(&home))
    };
    assert_eq!(
        fs::metadata(file).unwrap().permissions().mode() & 0o777,
        0o600
    );
    drop(first);
    // As after `kill -9` in the middle of a write.
    let name = file.file_name().unwrap().display();
    let draft = file.with_file_name(format!(".hostel-new-{name}~a1b2c3"));
    fs::copy(file, draft).unwrap();

    let (second, fetches) = provider(&home);
    assert_eq!(
        second.list().await.unwrap(),
        std::slice::from_ref(&request.id)
    );
    eventually("the machine to resume", || async {
        (*fetches.0.lock() == ["a"]).then_some(())
    })
    .await;
    for _ in 0..2 {
        assert_eq!(second.delete(&request.id).await, Ok(Removal::Gone));
    }
    assert!(files(&home).is_empty() && second.list().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_file_from_a_later_release_fails_only_its_own_machine() {
    let home = tempfile::tempdir().unwrap();
    provider(&home).0.ensure(&request("a")).await.unwrap();
    fs::write(&files(&home)[0], r#"{"version": 2, "state": {}}"#).unwrap();
    provider(&home).0.ensure(&request("b")).await.unwrap();

    let (provider, _) = provider(&home);
    let again = |name| MachineRequest {
        provisioned: true,
        ..request(name)
    };
    assert!(matches!(
        provider.ensure(&again("a")).await.unwrap().state,
        InstanceState::Failed(_)
    ));
    assert_eq!(
        provider.ensure(&again("b")).await.unwrap().state,
        InstanceState::Running
    );
}

#[tokio::test]
async fn an_unknown_type_and_a_refused_fetch_are_explained() {
    let home = tempfile::tempdir().unwrap();
    let (provider, _) = provider(&home);
    let unknown = MachineRequest {
        spec: json!({"instanceType": "m5.huge"}),
        ..request("a")
    };
    let Err(ProviderError::Invalid(message)) = provider.ensure(&unknown).await else {
        panic!("accepted")
    };
    assert!(
        message.contains("\"m5.huge\"") && message.contains("g4dn.xlarge"),
        "{message}"
    );
    assert_eq!(provider.list().await, Ok(Vec::new()));

    let failed = InstanceState::Failed("status 401".to_owned());
    let has_failed = || async {
        (provider.ensure(&request("refused")).await.unwrap().state == failed).then_some(())
    };
    eventually("the machine to fail", has_failed).await;
}
