//! What `node invite` prints and `node join` reads.

use std::io::Read;

use hostel_api::node_spec::{MachineIdentity, V1};
use serde::{Deserialize, Serialize};

use crate::UserData;

const MAX_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum InvitationError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("it is larger than {MAX_BYTES} bytes")]
    TooLarge,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("userData: {0}")]
    UserData(crate::Error),
}

/// It holds the pool's token, and so has no `Debug`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Invitation {
    pub version: V1,
    pub machine: MachineIdentity,
    /// The Ignition stub that the pool's machines boot from.
    pub user_data: String,
}

impl Invitation {
    pub fn read(source: impl Read) -> Result<Self, InvitationError> {
        let mut json = Vec::new();
        source.take(MAX_BYTES + 1).read_to_end(&mut json)?;
        if json.len() as u64 > MAX_BYTES {
            return Err(InvitationError::TooLarge);
        }
        let invitation: Self = serde_json::from_slice(&json)?;
        invitation.issuer()?;
        Ok(invitation)
    }

    /// Whether both are for one Machine of one management cluster, whatever their tokens.
    pub fn is_for_same_machine(&self, other: &Self) -> bool {
        self.machine == other.machine && self.issuer().ok() == other.issuer().ok()
    }

    /// The CA of the Ignition server.
    fn issuer(&self) -> Result<String, InvitationError> {
        let user_data =
            UserData::from_json(self.user_data.as_bytes()).map_err(InvitationError::UserData)?;
        Ok(user_data.ca_pem)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn text(version: u32, ca: &str, token: &str) -> String {
        let user_data = UserData {
            endpoint: "192.0.2.1:443".to_owned(),
            ca_pem: ca.to_owned(),
            token: token.to_owned(),
            node_pool: "clusters/rack".to_owned(),
            revision: "0123abcd".to_owned(),
            proxy: Default::default(),
        };
        let machine = json!({"version": 1, "nodeName": "one", "address": "192.0.2.2", "providerId": "user://demo/one"});
        json!({"version": version, "machine": machine, "userData": String::from_utf8(user_data.to_json()).unwrap()}).to_string()
    }

    #[test]
    fn a_new_token_is_the_same_invitation_and_another_issuer_is_not() {
        let read = |ca, token| Invitation::read(text(1, ca, token).as_bytes()).unwrap();
        assert!(read("ours", "old").is_for_same_machine(&read("ours", "new")));
        assert!(!read("ours", "old").is_for_same_machine(&read("theirs", "old")));
    }

    #[test]
    fn a_later_format_and_an_endless_file_are_refused() {
        let refusal = |source: &mut dyn Read| Invitation::read(source).err().unwrap().to_string();
        assert!(refusal(&mut text(2, "ca", "token").as_bytes()).contains("upgrade hostel"));
        assert!(refusal(&mut std::io::repeat(b' ')).contains("larger than"));
    }
}

#[cfg(test)]
mod released {
    use hostel_testkit::released::{opens_whole_until_later, text};

    use super::*;

    #[test]
    fn an_invitation_opens_whole() {
        let frozen = text("invitation.json");
        let whole: Invitation = opens_whole_until_later(&frozen);
        assert!(
            Invitation::read(frozen.as_bytes())
                .unwrap()
                .is_for_same_machine(&whole)
        );
    }
}
