//! The Secret that gives updating nodes their pool's user data, and the rules that open it to them.

use hostel_api::{keys, node_update::offer};
use hostel_reconcile::{Connection, Result};
use k8s_openapi::{
    ByteString,
    api::{
        core::v1::Secret,
        rbac::v1::{PolicyRule, Role, RoleBinding, RoleRef, Subject},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::ResourceExt;

/// The value of [`keys::MANAGED_BY`] on these objects.
pub(super) const MANAGER: &str = "in-place-update";
const PREFIX: &str = "update-";
const RBAC: &str = "rbac.authorization.k8s.io";

/// The name of a pool's Secret, Role and RoleBinding.
pub(super) fn name(pool: &str) -> String {
    format!("{PREFIX}{pool}")
}

pub(super) fn pool_of(secret: &Secret) -> Option<&str> {
    secret.metadata.name.as_ref()?.strip_prefix(PREFIX)
}

pub(super) struct Offer<'a> {
    pub pool: &'a str,
    pub revision: &'a str,
    pub user_data: &'a [u8],
    pub drain_timeout_seconds: Option<i32>,
    pub nodes: Vec<&'a str>,
}

impl Offer<'_> {
    /// The Secret comes first and goes last, so it alone tells whether anything is left.
    pub async fn publish(&self, guest: &Connection, live: Option<&Secret>) -> Result<()> {
        guest.apply(&self.secret(), live).await?;
        guest.ensure(&self.role()).await?;
        guest.ensure(&self.binding()).await.map(drop)
    }

    fn metadata(&self) -> ObjectMeta {
        ObjectMeta {
            namespace: Some(keys::SYSTEM_NAMESPACE.to_owned()),
            name: Some(name(self.pool)),
            labels: Some([(keys::MANAGED_BY.to_owned(), MANAGER.to_owned())].into()),
            ..ObjectMeta::default()
        }
    }

    fn secret(&self) -> Secret {
        let timeout = self.drain_timeout_seconds.filter(|seconds| *seconds > 0);
        let timeout = timeout.map(|seconds| (offer::DRAIN_TIMEOUT, seconds.to_string().into()));
        let data = [
            (offer::REVISION, self.revision.into()),
            (offer::USER_DATA, self.user_data.into()),
        ];
        let data = data
            .into_iter()
            .chain(timeout)
            .map(|(key, value)| (key.into(), ByteString(value)));
        Secret {
            metadata: self.metadata(),
            data: Some(data.collect()),
            ..Secret::default()
        }
    }

    fn role(&self) -> Role {
        let rule = PolicyRule {
            api_groups: Some(vec![String::new()]),
            resources: Some(vec!["secrets".to_owned()]),
            resource_names: Some(vec![name(self.pool)]),
            verbs: vec!["get".to_owned()],
            non_resource_urls: None,
        };
        Role {
            metadata: self.metadata(),
            rules: Some(vec![rule]),
        }
    }

    fn binding(&self) -> RoleBinding {
        let subject = |node| Subject {
            api_group: Some(RBAC.to_owned()),
            kind: "User".to_owned(),
            name: format!("system:node:{node}"),
            namespace: None,
        };
        RoleBinding {
            metadata: self.metadata(),
            role_ref: RoleRef {
                api_group: RBAC.into(),
                kind: "Role".into(),
                name: name(self.pool),
            },
            subjects: Some(self.nodes.iter().map(subject).collect()),
        }
    }
}

pub(super) async fn withdraw(guest: &Connection, secret: &Secret) -> Result<()> {
    let name = secret.name_any();
    if let Some(binding) = guest
        .get::<RoleBinding>(keys::SYSTEM_NAMESPACE, &name)
        .await?
    {
        guest.delete(&binding).await?;
    }
    if let Some(role) = guest.get::<Role>(keys::SYSTEM_NAMESPACE, &name).await? {
        guest.delete(&role).await?;
    }
    guest.delete(secret).await
}

#[cfg(test)]
mod released {
    use hostel_testkit::released::{opens_whole, text};

    use super::*;

    /// Nodes keep their agent through an upgrade, so it is the writer that must not change.
    #[test]
    fn an_offer_is_written_as_a_released_agent_reads_it() {
        let frozen: Secret = opens_whole(&text("update/offer.json"));
        let data = frozen.data.as_ref().unwrap();
        let offer = Offer {
            pool: pool_of(&frozen).unwrap(),
            revision: str::from_utf8(&data["revision"].0).unwrap(),
            user_data: &data["value"].0,
            drain_timeout_seconds: Some(600),
            nodes: Vec::new(),
        };
        assert!(hostel_reconcile::is_applied(&offer.secret(), &frozen));
    }
}
