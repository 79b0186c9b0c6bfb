//! Commands that destroy ask first at a terminal.

use crate::harness::{Host, Ran, run};

/// Runs hostel on a pseudo-terminal, on which `answer` is typed. All that it shows is in `stdout`.
async fn at_terminal(host: &Host, arguments: &str, answer: &str) -> Ran {
    let mut script = host.command_of("script".as_ref(), "--quiet --return /dev/null --command");
    script.env("SHELL", "/bin/sh");
    run(script.arg(format!("./hostel {arguments}")), answer).await
}

#[test]
fn destroying_needs_a_yes_at_a_terminal() {
    Host::with(async |host| {
        host.up("--no-operator").await;
        let management = host.management().await;
        for name in ["one", "two"] {
            let create = format!("create cluster local --name {name} --node-pool-replicas 0");
            host.hostel(&create).await.ok();
        }
        let there = async || management.kubectl("get hc,np -o name").await.ok();
        let before = there().await;

        // The last answer is Ctrl-D. A question must not vanish into a file with the errors.
        for (command, answer, question) in [
            ("destroy nodepool --name one", "n\n", "pool clusters/one?"),
            (
                "destroy cluster --name one 2>log",
                "\n",
                "cluster clusters/one ",
            ),
            ("down --purge", "\x04", "every cluster"),
        ] {
            let ran = at_terminal(host, command, answer).await;
            assert!(
                ran.code == Some(1) && ran.stdout.contains(question),
                "{ran:?}"
            );
            assert_eq!(there().await, before);
        }

        at_terminal(host, "destroy nodepool --name one", "y\n")
            .await
            .ok();
        let shown = at_terminal(host, "destroy cluster --name one --yes", "").await;
        assert!(!shown.ok().contains("[y/N]"));
        assert!(!there().await.contains("/one"));
        host.hostel("destroy nodepool --name two").await.ok();
        host.hostel("destroy cluster --name two").await.ok();

        host.hostel("install --image none --no-wait").await.ok();
        let kept = at_terminal(host, "uninstall", "no\n").await;
        assert!(kept.stdout.contains("nothing was changed"), "{kept:?}");
        let operator = "-n hostel get deployment hostel-operator";
        management.kubectl(operator).await.ok();

        at_terminal(host, "down --purge", "YES\n").await.ok();
        assert!(!host.home.path().exists());
    });
}
