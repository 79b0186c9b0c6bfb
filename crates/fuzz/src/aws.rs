//! The files of `--infra-json` and `--iam-json`, and issuers' URLs. Nothing here makes a request.

use hostel_aws::{iam, infra, roles::Issuer};

use crate::input::{file, text};

/// What was read is printed in a form that reads the same.
pub fn descriptions(input: &[u8]) -> Option<()> {
    let given = file(input);
    if let Ok(mut network) = infra::Description::read(given.path()) {
        // Only the format of 2021 has it, and that is not written.
        network.security_group_id = None;
        let written = file(&serde_json::to_vec(&network).unwrap());
        assert_eq!(infra::Description::read(written.path()).unwrap(), network);
    } else if let Ok(roles) = iam::Description::read(given.path()) {
        let written = file(&serde_json::to_vec(&roles).unwrap());
        assert_eq!(iam::Description::read(written.path()).unwrap(), roles);
    } else {
        let issuer = Issuer::parse(text(input)?)?;
        assert_eq!(Issuer::parse(&issuer.url()), Some(issuer));
    }
    Some(())
}
