use futures::FutureExt;
use hostel_api::node_pool::NodePool;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde_json::json;

use super::*;

fn raw(name: &str, revision: u64, data: serde_json::Value) -> Raw {
    let metadata = json!({"namespace": "n", "name": name, "resourceVersion": revision.to_string()});
    serde_json::from_str(&json!({"metadata": metadata, "data": data}).to_string()).unwrap()
}

fn plain(name: &str, revision: u64) -> Raw {
    raw(name, revision, json!({}))
}

fn listed(objects: Vec<Raw>) -> Cache<ConfigMap> {
    let cache = Cache(Arc::new(Store::new(Filter::default(), None)));
    relist(&cache, objects).unwrap();
    cache
}

fn relist(cache: &Cache<ConfigMap>, objects: Vec<Raw>) -> Result<(), Full> {
    let events = [Event::Init]
        .into_iter()
        .chain(objects.into_iter().map(Event::InitApply));
    events
        .chain([Event::InitDone(0)])
        .try_for_each(|event| cache.0.watched(Some(event)))
}

fn held(cache: &Cache<ConfigMap>, name: &str) -> Option<String> {
    cache.get("n", name)?.metadata.resource_version.clone()
}

#[test]
fn a_late_watch_does_not_undo_our_write() {
    let cache = listed(vec![plain("a", 1)]);
    cache.0.written(&plain("a", 5));
    cache.0.watched(Some(Event::Apply(plain("a", 2)))).unwrap();
    cache.0.watched(Some(Event::Delete(plain("a", 3)))).unwrap();
    assert_eq!(held(&cache, "a").as_deref(), Some("5"));
}

#[test]
fn a_late_reply_does_not_bring_back_a_deleted_object() {
    let cache = listed(vec![plain("a", 1)]);
    cache.0.watched(Some(Event::Delete(plain("a", 3)))).unwrap();
    cache.0.written(&plain("a", 2));
    assert_eq!(held(&cache, "a"), None);
}

#[test]
fn a_new_list_replaces_the_contents_even_if_revisions_went_back() {
    let cache = listed(vec![plain("a", 8), plain("b", 9)]);
    cache.0.watched(None).unwrap();
    assert!(cache.is_ready() && !cache.is_live());
    relist(&cache, vec![plain("a", 2)]).unwrap();
    assert_eq!(
        (held(&cache, "a").as_deref(), held(&cache, "b")),
        (Some("2"), None)
    );
    assert!(cache.is_live());
}

#[test]
fn a_list_ends_what_we_wrote_before_it_and_keeps_what_we_wrote_after() {
    let cache = listed(vec![]);
    cache.0.watched(Some(Event::Init)).unwrap();
    cache.0.written(&plain("deleted", 5));
    cache.0.written(&plain("newer", 9));
    cache.0.watched(Some(Event::InitDone(7))).unwrap();
    cache.0.written(&plain("deleted-with-a-slow-reply", 6));
    assert_eq!(cache.all().len(), 1);
    assert_eq!(held(&cache, "newer").as_deref(), Some("9"));
}

#[test]
fn a_malformed_object_hides_no_other() {
    let cache = listed(vec![raw("a", 1, json!(7)), plain("b", 2)]);
    assert_eq!(cache.in_namespace("n").len(), 1);
    assert!(cache.malformed(&ObjectKey::new("n", "a")).is_some());
}

#[test]
fn managed_fields_are_not_kept() {
    let json = r#"{"data": {"managedFields": "kept"},
        "metadata": {"name": "a", "managedFields": [{"manager": "m"}], "namespace": "n"}}"#;
    let cache = listed(vec![serde_json::from_str(json).unwrap()]);
    let object = cache.get("n", "a").unwrap();
    assert_eq!(object.metadata.managed_fields, None);
    assert_eq!(object.data.as_ref().unwrap()["managedFields"], "kept");
}

#[test]
fn caches_over_their_budget_are_not_live_until_a_list_fits() {
    let budget = Some(Budget::new(25_000));
    let [cache, other] = [(); 2]
        .map(|()| Cache::<ConfigMap>(Arc::new(Store::new(Filter::default(), budget.clone()))));
    let large = |name, revision| raw(name, revision, json!({"a": "x".repeat(10_000)}));
    relist(&cache, vec![large("a", 1), large("b", 2)]).unwrap();
    cache.0.watched(Some(Event::Apply(large("b", 3)))).unwrap();

    assert!(relist(&other, vec![large("c", 4)]).is_err());
    assert!(!other.is_ready());
    assert!(cache.0.watched(Some(Event::Apply(large("d", 5)))).is_err());
    assert!(!cache.is_live() && cache.get("n", "d").is_none());

    // The first list finds the room still taken by what has been deleted since.
    assert!(relist(&cache, vec![large("d", 5)]).is_err());
    relist(&cache, vec![large("d", 5)]).unwrap();
    relist(&other, vec![large("c", 4)]).unwrap();
    assert!(cache.is_live() && other.is_live());
}

fn pool(name: &str, revision: u64, cluster: serde_json::Value) -> Raw {
    let metadata = json!({"namespace": "n", "name": name, "resourceVersion": revision.to_string()});
    let spec = json!({
        "clusterName": cluster, "release": {"image": "1.34.3"},
        "management": {"upgradeType": "Replace"}, "platform": {"type": "Local"},
    });
    serde_json::from_str(&json!({"metadata": metadata, "spec": spec}).to_string()).unwrap()
}

fn pools() -> (Cache<NodePool>, impl Fn(Event)) {
    let cache = Cache(Arc::new(Store::new(Filter::default(), None)));
    let store = Arc::clone(&cache.0);
    (cache, move |event| store.watched(Some(event)).unwrap())
}

#[test]
fn a_cluster_has_exactly_its_own_objects() {
    let (cache, watched) = pools();
    let of = |cluster: &str| {
        let pools = cache.of_cluster(&ObjectKey::new("n", cluster));
        Vec::from_iter(pools.iter().map(|it| it.name_any())).join(" ")
    };
    watched(Event::Apply(pool("older", 1, json!("a-b"))));
    assert_eq!(of("a-b"), "older");
    watched(Event::Apply(pool("newer", 2, json!("a-b"))));
    watched(Event::Apply(pool("dotted", 3, json!("a.b"))));
    cache.0.written(&pool("ours", 9, json!("a")));
    assert_eq!(
        [of("a-b"), of("a.b"), of("a")],
        ["newer older", "dotted", "ours"]
    );
    assert_eq!(cache.of_plane("n-a-b").len(), 3);

    watched(Event::Apply(pool("older", 4, json!("a"))));
    watched(Event::Apply(pool("newer", 5, json!(7))));
    watched(Event::Delete(pool("dotted", 6, json!("a.b"))));
    assert_eq!(of("a"), "older ours");
    assert_eq!(cache.by_place().keys_of_groups_in("n-a-b"), []);
    assert_eq!(cache.all_malformed().len(), 1);

    watched(Event::Init);
    watched(Event::InitDone(10));
    assert!(cache.by_place().groups().is_empty() && cache.0.contents.read().malformed.is_empty());
}

#[test]
fn a_follower_is_woken_only_by_what_may_concern_it() {
    let (cache, watched) = pools();
    let mut followers = [
        cache.changes_of(&ObjectKey::new("n", "a")),
        cache.changes_of(&ObjectKey::new("n", "b")),
        cache.changes_in("n"),
        cache.changes_in("other"),
    ];
    let mut woken = || {
        followers
            .each_mut()
            .map(|it| it.next().now_or_never().is_some())
    };
    watched(Event::InitDone(0));
    assert_eq!(woken(), [true; 4]);
    watched(Event::Apply(pool("p", 1, json!("a"))));
    assert_eq!(woken(), [true, false, true, false]);
    watched(Event::Apply(pool("p", 2, json!("b"))));
    assert_eq!(woken(), [true, true, true, false]);
    watched(Event::Delete(pool("p", 3, json!("b"))));
    assert_eq!(woken(), [false, true, true, false]);

    watched(Event::Apply(pool("unreadable", 4, json!(7))));
    assert_eq!(woken(), [true; 4]);
    watched(Event::Delete(pool("unreadable", 5, json!(7))));
    assert_eq!(woken(), [true; 4]);
    cache.0.watched(None).unwrap();
    assert_eq!(woken(), [true; 4]);
}
