use std::sync::Arc;

use futures::FutureExt;
use hostel_api::node_pool::{NodePool, NodePoolStatus};
use kube::api::ObjectMeta;
use parking_lot::Mutex;

use super::*;
use crate::{Event, Severity};

/// Logs each request, and refuses those about the object `bad` with `code`.
#[derive(Default)]
struct Log {
    code: u16,
    lines: Mutex<Vec<String>>,
}

impl Log {
    fn note(&self, verb: &'static str, name: &str, detail: &str) -> Result<()> {
        self.lines.lock().push(format!("{verb} {name}{detail}"));
        let error = Error {
            verb,
            kind: String::new(),
            key: ObjectKey::default(),
            code: Some(self.code),
            message: String::new(),
        };
        if name == "bad" { Err(error) } else { Ok(()) }
    }
}

impl Server for Log {
    async fn create_object(&self, object: &AnyObject) -> Result<()> {
        self.note("create", object.name(), "")
    }

    async fn apply_object(&self, object: &AnyObject) -> Result<()> {
        self.note("apply", object.name(), "")
    }

    async fn update_object(
        &self,
        update: &Update,
        version: Option<&str>,
    ) -> Result<Option<String>> {
        let pool = update.wanted.downcast::<NodePool>().unwrap();
        let status = pool.status.as_ref().map(|it| it.replicas);
        self.note(
            "patch",
            update.live.name(),
            &format!(" at {version:?} to {status:?}"),
        )?;
        Ok(version.map(|it| format!("{it}+")))
    }

    async fn delete_object(&self, object: &AnyObject) -> Result<()> {
        self.note("delete", object.name(), "")
    }

    async fn look_up(&self, lookup: &Lookup) -> Result<Vec<ObjectMeta>> {
        self.note("get", &lookup.key.name, "").map(|()| Vec::new())
    }

    fn record(&self, event: Event) {
        self.lines.lock().push(event.to_string());
    }
}

fn pool(name: &str) -> Arc<NodePool> {
    let mut pool = NodePool::new(name, Default::default());
    pool.metadata.resource_version = Some("1".to_owned());
    Arc::new(pool)
}

fn status(replicas: i32) -> Option<Write> {
    Write::status(
        &pool("p"),
        NodePoolStatus {
            replicas,
            ..Default::default()
        },
    )
}

/// A whole plan with `middle` among its ordered writes. Returns whether it worked, and the requests.
fn apply(code: u16, middle: Option<Write>) -> (bool, String) {
    let mut plan = Plan::only(Write::finalizer(&pool("p"), "held", true));
    plan.ordered.push(middle);
    let event = Event::new(&*pool("p"), Severity::Normal, "Deleted", "next");
    plan.ordered
        .push(Write::delete(pool("next")).map(|it| it.announcing([event])));
    plan.independent.delete([&pool("other")]);
    plan.status = status(1);
    plan.on_failure = Some(Box::new(|_| status(0)));
    let log = Log {
        code,
        ..Log::default()
    };
    let outcome = plan.apply(&log).now_or_never().unwrap();
    let lines = log.lines.into_inner();
    assert_eq!(lines[0], r#"patch p at Some("1") to None"#);
    (outcome.is_ok(), lines[1..].join("; "))
}

#[test]
fn the_status_comes_last_and_follows_the_plans_own_update() {
    let all =
        r#"delete next; NodePool p: Deleted: next; delete other; patch p at Some("1+") to Some(1)"#;
    assert_eq!(apply(0, None), (true, all.to_owned()));
}

#[test]
fn a_refusal_stops_what_depends_on_it_and_is_reported() {
    let sent = r#"delete bad; delete other; patch p at Some("1+") to Some(0)"#;
    assert_eq!(
        apply(403, Write::delete(pool("bad"))),
        (false, sent.to_owned())
    );
}

#[test]
fn a_plan_from_a_stale_cache_writes_no_status() {
    let conflict = apply(409, Write::delete(pool("bad")));
    assert_eq!(conflict, (false, "delete bad; delete other".to_owned()));
    let exists = Write::confirm::<NodePool>(ObjectKey::new("", "gone"), |found| found.is_some());
    assert_eq!(
        apply(0, Some(exists)),
        (false, "get gone; delete other".to_owned())
    );
}

#[test]
fn nothing_is_made_for_an_object_that_did_not_get_its_finalizer() {
    for (code, works) in [(409, false), (404, true)] {
        let mut plan = Plan::only(Write::finalizer(&pool("bad"), "held", true));
        plan.independent
            .push(Write::create(NodePool::clone(&pool("child"))));
        let log = Log {
            code,
            ..Log::default()
        };
        assert_eq!(plan.apply(&log).now_or_never().unwrap().is_ok(), works);
        assert_eq!(log.lines.lock().len(), 1);
    }
}
