//! The process dies after each call in turn: the call has its effect, and its answer is never read.
//!
//! The commands keep nothing of their own, so such a death leaves only the account as that call left it.

use hostel_aws::Aws;
use hostel_testkit::aws::{Account, FakeAws};

use crate::world::*;

/// Runs `next` from where each call of `history` left the account, and expects the same view every time.
async fn resume_everywhere(
    fake: &FakeAws,
    history: Vec<(String, Account)>,
    next: impl AsyncFn(),
    view: fn(&Account) -> Vec<String>,
    expected: &[String],
) {
    let mut states: Vec<_> = history.into_iter().enumerate().collect();
    // A call that changed nothing, not even how long something stays unseen, has the rerun of the call before it.
    states.dedup_by(|(_, (_, later)), (_, (_, earlier))| later == earlier);
    assert!(states.len() > 15, "{}", states.len());
    for (index, (action, account)) in states {
        *fake.account() = account;
        next().await;
        assert_same(
            &view(&fake.account()),
            expected,
            &format!("interrupted after call {index}, {action}"),
        );
    }
}

/// Returns what the account held before the target was made.
async fn beside_a_neighbour(fake: &FakeAws, aws: &Aws) -> Vec<String> {
    let (neighbour, _) = create(aws, NEIGHBOUR, "a").await;
    age(&mut fake.account(), &neighbour);
    borrowed_vpc(&mut fake.account(), ID);
    fake.account().page_size = 10;
    fake.snapshot()
}

#[tokio::test]
async fn create_infra_doubles_nothing() {
    let (fake, aws) = fake().await;
    // Long enough for the rerun's check and its first look to miss what the dead run made.
    fake.account().lag = 3;
    let work = async || drop(create_infra(&aws, network(ID, "a")).await.unwrap());
    let history = fake.history(work()).await;
    let expected = fake.account().outline();
    resume_everywhere(&fake, history, work, Account::outline, &expected).await;
    assert!(
        fake.calls().contains(&"ec2:DeleteVpc".to_owned()),
        "no rerun met a twin"
    );
}

#[tokio::test]
async fn create_iam_doubles_nothing() {
    let (fake, aws) = fake().await;
    fake.account().lag = 2;
    let work = async || drop(create_iam(&aws, identity(ID)).await.unwrap());
    let history = fake.history(work()).await;
    let expected = fake.account().outline();
    resume_everywhere(&fake, history, work, Account::outline, &expected).await;
}

#[tokio::test]
async fn destroy_leaks_nothing_and_spares_the_neighbour_and_the_borrowed_vpc() {
    let (fake, aws) = fake().await;
    let before = beside_a_neighbour(&fake, &aws).await;
    let (target, _) = create(&aws, ID, "a").await;
    age(&mut fake.account(), &target);
    let work = async || assert_eq!(destroy(&aws, &destruction(ID)).await.left, []);
    let history = fake.history(work()).await;
    resume_everywhere(&fake, history, work, Account::snapshot, &before).await;
}

#[tokio::test]
async fn destroy_clears_a_creation_that_never_finished() {
    let (fake, aws) = fake().await;
    let before = fake.snapshot();
    let mut history = fake
        .history(async { drop(create(&aws, ID, "a").await) })
        .await;
    history.retain(|(action, _)| action.starts_with("Create") || action.starts_with("Allocate"));
    let work = async || assert_eq!(destroy(&aws, &destruction(ID)).await.left, []);
    resume_everywhere(&fake, history, work, Account::snapshot, &before).await;
}

#[tokio::test]
async fn destroy_asks_again_for_an_address_that_answers_auth_failure() {
    let (fake, aws) = fake().await;
    create(&aws, ID, "a").await;
    fake.fail("ReleaseAddress", "AuthFailure", 2);
    assert_eq!(destroy(&aws, &destruction(ID)).await.left, []);
}
