//! The objects of a plane that a release ran as pods.

use std::collections::BTreeMap;

use hostel_testkit::{Options, released};

use super::{bench::Bench, *};

/// Flags whose values are also in a member's data.
const IDENTITY: [&str; 3] = ["--name=", "--data-dir=", "--initial-advertise-peer-urls="];

/// What is lost, or cut off from its clients, if it changes. An object that was made again has another UID.
async fn lasting(bench: &Bench) -> BTreeMap<String, Value> {
    let mut all = BTreeMap::new();
    all.extend(parts(bench, |set: &StatefulSet| storage(set)).await);
    all.extend(parts(bench, |claim: &PersistentVolumeClaim| json!(claim.spec)).await);
    all.extend(parts(bench, |service: &Service| json!(service.spec)).await);
    all.extend(parts(bench, |formed: &ConfigMap| json!(formed.data)).await);
    all.extend(parts(bench, |_: &Deployment| Value::Null).await);
    all.extend(parts(bench, |_: &PodDisruptionBudget| Value::Null).await);
    all.extend(parts(bench, |_: &NetworkPolicy| Value::Null).await);
    all
}

async fn parts<K: Object + released::Stored>(
    bench: &Bench,
    part: impl Fn(&K) -> Value,
) -> Vec<(String, Value)> {
    let objects = bench.api.list::<K>(Filter::namespace(bench.plane().name));
    let entry = |it: &K| {
        let name = format!("{} {}", K::kind(&()), it.name_any());
        (name, json!([it.uid(), part(it)]))
    };
    objects.await.unwrap().iter().map(entry).collect()
}

fn storage(member: &StatefulSet) -> Value {
    let pod = &json!(member)["spec"]["template"]["spec"];
    let those = |list: &Value, wanted: &dyn Fn(&Value) -> bool| {
        let found = Vec::from_iter(list.as_array().unwrap().iter().filter(|it| wanted(it)));
        assert!(!found.is_empty(), "{list}");
        json!(found)
    };
    let is_data = |it: &Value| it["name"] == "data";
    let is_identity =
        |it: &Value| (IDENTITY.iter()).any(|flag| it.as_str().unwrap().starts_with(flag));
    json!([
        those(&pod["volumes"], &is_data),
        those(&pod["containers"][0]["volumeMounts"], &is_data),
        those(&pod["containers"][0]["args"], &is_identity),
    ])
}

async fn restore<K: Object + released::Stored>(bench: &Bench) {
    for object in released::pods::<K>() {
        bench.api.create(&object).await.unwrap();
    }
}

async fn released_plane(server: &ApiServer) -> Bench {
    let mut bench = Bench::on(server, "demo", json!({})).await;
    restore::<Service>(&bench).await;
    restore::<PersistentVolumeClaim>(&bench).await;
    restore::<ConfigMap>(&bench).await;
    restore::<StatefulSet>(&bench).await;
    restore::<Deployment>(&bench).await;
    restore::<PodDisruptionBudget>(&bench).await;
    restore::<NetworkPolicy>(&bench).await;
    bench.runtime = PodRuntime::new(Connection::new(server.client()), options());
    bench.runtime.ready().await;
    bench
}

#[tokio::test]
async fn members_keep_their_data_and_services_their_addresses() {
    // Its own server, where the frozen addresses and ports are free.
    let server = ApiServer::start(Options::default()).await;
    let mut bench = released_plane(&server).await;
    let before = lasting(&bench).await;
    // An edit, so that every workload is written, and refused if a field that cannot change has.
    let selector = json!({"tier": "planes"});
    (bench.cluster.spec.other).insert("nodeSelector".to_owned(), selector.clone());
    for _ in 0..3 {
        bench.report_members_ready().await;
        bench.pass().await;
    }
    for member in bench.members().await {
        assert_eq!(
            json!(member)["spec"]["template"]["spec"]["nodeSelector"],
            selector
        );
    }

    let after = lasting(&bench).await;
    for (name, frozen) in &before {
        assert_eq!(after.get(name), Some(frozen), "{name}");
    }
    assert_eq!(
        bench.runtime.claims.in_namespace(&bench.plane().name).len(),
        3
    );
    let site = bench.runtime.site(&bench.plane()).await.unwrap();
    assert_eq!(site.api_server.published.to_string(), "192.0.2.1:30958");

    etcd_moves_by_one_member_and_one_step_after_a_trial(&mut bench).await;
}

async fn tags(bench: &Bench) -> String {
    let tag = |set: &StatefulSet| {
        let image = &json!(set)["spec"]["template"]["spec"]["containers"][0]["image"];
        image
            .as_str()
            .unwrap()
            .rsplit_once(':')
            .unwrap()
            .1
            .to_owned()
    };
    Vec::from_iter(bench.members().await.iter().map(tag)).join(" ")
}

async fn etcd_moves_by_one_member_and_one_step_after_a_trial(bench: &mut Bench) {
    let plane = bench.plane().name;
    for [from, to] in [["3.5.21-0", "3.5.32-0"], ["3.5.32-0", "3.6.11-0"]] {
        bench.report_members_ready().await;
        bench.pass().await;
        bench.pass().await;
        assert_eq!(tags(bench).await, [from; 3].join(" "));
        let trial = bench.runtime.pods.get(&plane, "etcd-next").unwrap();
        let image = trial.spec.as_ref().unwrap().containers[0].image.as_ref();
        assert!(image.unwrap().ends_with(to));
        let done = json!({"status": {"phase": "Succeeded"}});
        let own = &bench.runtime.management;
        (own.patch_subresource(&*trial, "status", done).await).unwrap();
        for expected in [[to, from, from], [to, to, from], [to, to, to]] {
            bench.pass().await;
            bench.pass().await;
            assert_eq!(tags(bench).await, expected.join(" "));
            bench.report_members_ready().await;
        }
    }
    // The claims alone keep the members from going back.
    let members = bench.runtime.members.in_namespace(&plane);
    bench.runtime.delete_all(members).await.unwrap();
    bench.pass().await;
    assert_eq!(tags(bench).await, ["3.6.11-0"; 3].join(" "));
    assert!(bench.runtime.pods.get(&plane, "etcd-next").is_none());
}
