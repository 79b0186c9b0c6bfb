//! Decides which clusters of one ClusterPolicy may upgrade now.

use hostel_api::{
    cluster_policy::UpgradePolicy,
    conditions::whole_seconds,
    hosted_cluster::policies::{UpgradeState, UpgradeStatus},
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

/// One cluster of the policy.
#[derive(Clone, Debug, Default)]
pub struct Member {
    pub name: String,
    pub status: Option<UpgradeStatus>,
    /// The control plane or pool that is not yet at the version in its spec.
    pub behind: Option<String>,
    /// What keeps it from serving, if that may pass by itself.
    pub unready: Option<String>,
    pub failure: Option<String>,
}

pub struct Waves {
    /// For each member, in their order.
    pub statuses: Vec<Option<UpgradeStatus>>,
    /// When time alone will change something.
    pub due: Option<Timestamp>,
}

/// `members` are in the order in which they are admitted.
pub fn plan(name: &str, policy: &UpgradePolicy, members: &[Member], now: Timestamp) -> Waves {
    use UpgradeState::{Failed, Soaking, Upgrading, Waiting};
    let status = |member: &Member, state, wave, message| {
        let unchanged = member.status.as_ref().filter(|it| it.state == state);
        let since = unchanged.map_or(Time(whole_seconds(now)), |it| it.since.clone());
        UpgradeStatus {
            policy: name.to_owned(),
            state,
            wave,
            since,
            message,
        }
    };
    let follow = |member: &Member| {
        let before = member.status.as_ref().filter(|it| it.state != Waiting)?;
        let awaited = member.behind.as_ref().or(member.unready.as_ref());
        let (state, message) = match (before.state, &member.failure, &member.unready, awaited) {
            (_, Some(why), ..) | (Soaking | Failed, _, Some(why), _) => (Failed, why.clone()),
            // A further change of version waits for a wave of its own.
            (Soaking, ..) | (.., None) => (
                Soaking,
                format!("must stay healthy for {:#}", policy.soak()),
            ),
            (.., Some(what)) => (Upgrading, format!("waiting for {what}")),
        };
        Some(status(member, state, before.wave, message))
    };
    let mut statuses = Vec::from_iter(members.iter().map(follow));
    let under_way = Vec::from_iter(statuses.iter().flatten());

    let soak_end = |it: &&UpgradeStatus| {
        it.since
            .0
            .checked_add(policy.soak())
            .ok()
            .filter(|_| it.state == Soaking)
    };
    let wave_end = under_way
        .iter()
        .map(soak_end)
        .collect::<Option<Vec<_>>>()
        .and_then(|ends| ends.into_iter().max());
    let is_over = wave_end.is_some_and(|end| end <= now);
    let failed = members
        .iter()
        .zip(&statuses)
        .find(|(_, it)| it.as_ref().is_some_and(|it| it.state == Failed));
    let failed = failed.map(|(member, _)| &member.name);
    let opening = policy.next_opening(now);

    let size = policy.max_concurrent.max(1) as usize;
    // Clusters are applied one by one, so a wave that has room takes in those that come late.
    let is_closed = is_over || failed.is_some() || opening != Ok(now);
    let room = if is_closed {
        0
    } else {
        size.saturating_sub(under_way.len())
    };
    let expected = members
        .iter()
        .filter(|it| it.behind.is_some())
        .filter_map(|it| Some(it.status.as_ref()?.wave))
        .min();
    let running = under_way.iter().map(|it| it.wave).max();
    let current = running.or(expected).unwrap_or(1);
    let first_later = current.saturating_add(u32::from(running.is_some() || room > 0));
    let obstacle = match (failed, &opening) {
        (Some(cluster), _) => format!("halted, because the upgrade of {cluster} has failed"),
        (_, Err(problem)) => format!("ClusterPolicy {name}: {problem}"),
        (_, Ok(opens)) if *opens > now => format!("the next window opens at {opens}"),
        _ => format!("wave {current} is under way"),
    };

    let mut waiting = 0;
    for (member, slot) in members.iter().zip(&mut statuses) {
        if slot.is_some() {
            slot.take_if(|_| is_over);
        } else if let Some(what) = &member.behind {
            *slot = Some(match usize::checked_sub(waiting, room) {
                None => status(member, Upgrading, current, format!("waiting for {what}")),
                Some(place) => {
                    let wave =
                        first_later.saturating_add(u32::try_from(place / size).unwrap_or(u32::MAX));
                    status(member, Waiting, wave, obstacle.clone())
                }
            });
            waiting += 1;
        }
    }
    let due = [wave_end, opening.ok()]
        .into_iter()
        .flatten()
        .filter(|it| *it > now)
        .min();
    Waves { statuses, due }
}

#[cfg(test)]
mod tests {
    use hostel_api::cluster_policy::Window;
    use jiff::SignedDuration;
    use proptest::prelude::*;

    use super::*;

    fn fleet(size: usize) -> Vec<Member> {
        let member = |index| Member {
            name: format!("c{index}"),
            behind: Some("it".to_owned()),
            ..Member::default()
        };
        (0..size).map(member).collect()
    }

    fn state(member: &Member) -> Option<UpgradeState> {
        member.status.as_ref().map(|it| it.state)
    }

    #[test]
    fn nothing_begins_outside_a_window() {
        let window = Window {
            start: "02:00".to_owned(),
            length: "1h".to_owned(),
            ..Window::default()
        };
        let policy = UpgradePolicy {
            max_concurrent: 2,
            windows: vec![window],
            ..UpgradePolicy::default()
        };
        let closed = plan("p", &policy, &fleet(3), Timestamp::UNIX_EPOCH);
        let waves = |waves: &Waves| {
            Vec::from_iter(
                waves
                    .statuses
                    .iter()
                    .flatten()
                    .map(|it| (it.state, it.wave)),
            )
        };
        assert_eq!(
            waves(&closed),
            [1, 1, 2].map(|wave| (UpgradeState::Waiting, wave))
        );
        let open = plan("p", &policy, &fleet(3), closed.due.unwrap());
        assert_eq!(
            waves(&open),
            [
                (UpgradeState::Upgrading, 1),
                (UpgradeState::Upgrading, 1),
                (UpgradeState::Waiting, 2)
            ]
        );
    }

    proptest! {
        #![proptest_config(hostel_testkit::proptest_config(256))]

        /// In each step one cluster fails, is mended or gets on, and the writes stop at any point.
        #[test]
        fn waves_stay_small_halt_at_a_failure_and_end(
            size in 1..4_u32,
            steps in prop::collection::vec((0..7_usize, 0..6_u8, 0..10_usize), 0..120),
        ) {
            let policy = UpgradePolicy { max_concurrent: size, soak: Some("3m".to_owned()), windows: Vec::new() };
            let (mut members, mut now) = (fleet(7), Timestamp::UNIX_EPOCH);
            let mut healthy_since = [now; 7];
            let mending = (0..700).map(|step| (step % 7, 1, 7));
            for (index, happening, written) in steps.into_iter().chain(mending) {
                now += SignedDuration::from_mins(1);
                let member = &mut members[index];
                if state(member).is_some_and(|it| it != UpgradeState::Waiting) {
                    member.failure = (happening == 0).then(|| "broken".to_owned());
                    if happening != 0 && member.behind.take().is_some() {
                        healthy_since[index] = now;
                    }
                }
                let has_failure = members.iter().any(|it| it.failure.is_some());
                let statuses = plan("p", &policy, &members, now).statuses;
                for (index, (member, status)) in members.iter_mut().zip(statuses).take(written).enumerate() {
                    let (before, after) = (state(member), status.as_ref().map(|it| it.state));
                    let is_admitted = matches!(before, None | Some(UpgradeState::Waiting)) && after == Some(UpgradeState::Upgrading);
                    prop_assert!(!(is_admitted && has_failure));
                    if before.is_some() && after.is_none() {
                        prop_assert!(!has_failure && now.duration_since(healthy_since[index]) >= policy.soak());
                    }
                    member.status = status;
                }
                let under_way = members.iter().filter_map(state).filter(|it| *it != UpgradeState::Waiting);
                prop_assert!(under_way.count() <= size as usize);
            }
            prop_assert!(members.iter().all(|it| it.behind.is_none() && it.status.is_none()));
        }
    }
}
