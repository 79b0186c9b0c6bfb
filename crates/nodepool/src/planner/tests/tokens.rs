use std::sync::Arc;

use hostel_reconcile::named;
use jiff::SignedDuration;
use kube::ResourceExt;
use serde_json::json;

use super::world::{World, file};
use crate::tokens::lifecycle::{GRACE, ROTATE_AFTER};
use crate::tokens::{self, Token, user_data_secret_name};

const SECOND: SignedDuration = SignedDuration::from_secs(1);

fn presents(world: &World, token: &Token) -> bool {
    let name = user_data_secret_name("p", &token.revision);
    let stub = tokens::user_data(named(&world.owned.secrets, &name).unwrap()).unwrap();
    hostel_machine_config::UserData::from_json(stub)
        .unwrap()
        .token
        == token.current.bearer
}

fn change(world: &mut World, text: &str) -> Vec<String> {
    world.configure(file("a", text));
    world.settle()
}

#[test]
fn a_rotation_keeps_the_previous_credential_and_rolls_nothing() {
    let mut world = World::settled(json!({}));
    let first = world.tokens().remove(0);
    assert_eq!(world.due, first.generated_at.map(|at| at + ROTATE_AFTER));
    assert!(world.wait(ROTATE_AFTER - SECOND).is_empty());

    let id = &first.revision;
    let token_first = [
        format!("update Secret token-p-{id}"),
        format!("update Secret user-data-p-{id}"),
    ];
    assert_eq!(world.wait(SECOND), token_first);
    let second = world.tokens().remove(0);
    assert_eq!(second.previous.as_ref(), Some(&first.current));
    assert!(second.current != first.current && presents(&world, &second));

    world.wait(ROTATE_AFTER);
    assert!(
        world.tokens()[0]
            .credentials()
            .all(|it| *it != first.current)
    );
}

#[test]
fn a_superseded_token_is_stamped_once_and_goes_after_its_grace() {
    let mut world = World::settled(json!({}));
    change(&mut world, "new");
    let [old, new] = &world.tokens()[..] else {
        panic!("two tokens")
    };
    assert_eq!(tokens::target([old, new]), Some(new));
    assert!(!old.is_expired(world.now) && world.due == old.expires_at);

    assert!(world.wait(GRACE - SECOND).is_empty());
    world.wait(SECOND);
    assert_eq!(world.tokens(), std::slice::from_ref(new));
    assert_eq!(world.owned.secrets.len(), 2);
}

#[test]
fn a_revert_revives_the_token_that_machines_were_given() {
    let mut world = World::new(json!({}));
    change(&mut world, "one");
    let first = world.tokens().remove(0);
    change(&mut world, "two");
    change(&mut world, "one");
    assert_eq!(tokens::target(&world.tokens()), Some(&first));
}

#[test]
fn an_expired_credential_is_not_revived() {
    let mut world = World::new(json!({}));
    change(&mut world, "one");
    let first = world.tokens().remove(0);
    change(&mut world, "two");
    world.now += GRACE;
    change(&mut world, "one");
    assert!(
        world.tokens()[0]
            .credentials()
            .all(|it| *it != first.current)
    );
}

#[test]
fn a_revision_that_never_finished_leaves_nothing() {
    let mut world = World::new(json!({}));
    for text in ["a", "b", "c"] {
        change(&mut world, text);
    }
    world.wait(GRACE);
    let names = Vec::from_iter(world.owned.secrets.iter().map(|it| it.name_any()));
    let id = &world.tokens()[0].revision;
    assert_eq!(
        names,
        [format!("token-p-{id}"), format!("user-data-p-{id}")]
    );
}

#[test]
fn old_secrets_last_as_long_as_sets_and_machines_need_them() {
    let mut world = World::settled(json!({}));
    world.launch("old", json!({}));
    change(&mut world, "new");
    world.wait(ROTATE_AFTER * 3);
    let old = world.tokens().remove(0);
    assert!(old.superseded && old.expires_at.is_none() && presents(&world, &old));

    Arc::make_mut(&mut world.owned.sets[0]).spec.replicas = Some(0);
    world.settle();
    assert_eq!(world.wait(GRACE), [format!("delete Secret {}", old.name)]);
    world.owned.machines.clear();
    assert!(
        world
            .settle()
            .contains(&format!("delete Secret user-data-p-{}", old.revision))
    );
}

#[test]
fn damage_is_repaired_and_a_later_format_is_left_alone() {
    let mut world = World::settled(json!({}));
    let put = |world: &mut World, key: &str, value: &str| {
        let data = Arc::make_mut(&mut world.owned.secrets[0])
            .data
            .as_mut()
            .unwrap();
        data.insert(key.to_owned(), k8s_openapi::ByteString(value.into()));
    };
    put(&mut world, "token", "");
    world.settle();
    assert!(presents(&world, &world.tokens()[0]));
    world.tokens()[0].revision_inputs().unwrap();

    put(&mut world, "format-version", "2");
    assert_eq!(world.settle(), ["status"]);
    assert!(
        world
            .message("ValidGeneratedPayload")
            .contains("upgrade hostel")
    );
}

#[test]
fn credentials_show_in_no_status_or_debug_output() {
    let world = World::settled(json!({}));
    let token = world.tokens().remove(0);
    let shown = format!("{token:?} {:?}", world.pool);
    assert!(!shown.contains(&token.current.bearer) && !shown.contains(&token.current.bootstrap));
}
