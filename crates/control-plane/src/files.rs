//! The files that one component reads, and which changes to them need a restart.

use std::collections::BTreeMap;

use hostel_api::names;

use hostel_trust::certificates_in;

use crate::{
    Keys,
    keys::{ETCD_CA, KUBECONFIG_CA},
};

pub(crate) const KUBECONFIG: &str = "kubeconfig";
pub(crate) const CLIENT_CA: &str = "client-ca.crt";
pub(crate) const AUTHENTICATION: &str = "authentication.json";
const DIGITS: usize = 16;

/// Contents by name. No `Debug`: they hold keys.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Files(pub BTreeMap<String, String>);

impl Files {
    /// The `NAME` of a file that is one half of `NAME.crt` and `NAME.key`.
    fn pair_of<'a>(&self, file: &'a str) -> Option<&'a str> {
        let (name, _) = file.rsplit_once('.')?;
        let has = |ending| self.0.contains_key(&format!("{name}.{ending}"));
        (has("crt") && has("key")).then_some(name)
    }

    /// Every program reads the pairs that its flags name again. The tunnel's client is named in a file.
    fn text(&self, reloaded: bool) -> String {
        let is_reloaded = |file: &str| {
            [CLIENT_CA, AUTHENTICATION].contains(&file)
                || self.pair_of(file).is_some_and(|it| it != "tunnel-client")
        };
        let chosen = self.0.iter().filter(|it| is_reloaded(it.0) == reloaded);
        chosen.map(|(_, text)| text.as_str()).collect()
    }

    /// Changes when a file does that the program reads only at its start.
    pub fn revision(&self) -> String {
        names::digest(self.text(false).as_bytes(), DIGITS)
    }

    /// Changes when a file does that the program reads again by itself. `None` if it has none.
    pub(crate) fn reloaded_digest(&self) -> Option<String> {
        let text = self.text(true);
        (!text.is_empty()).then(|| names::digest(text.as_bytes(), DIGITS))
    }

    /// The same files of `component`, with the certificates that `keys` now has.
    pub fn renewed(&self, component: &str, keys: &Keys) -> Self {
        let own_etcd = self.0.get("etcd-ca.crt") == Some(&keys.bundle(ETCD_CA));
        let renewed = |(file, old): (&String, &String)| {
            let new = match self.pair_of(file) {
                // That of an unmanaged etcd is the user's.
                Some("etcd-client") if !own_etcd => None,
                Some(_) => keys.entries.get(file).cloned(),
                None if file == KUBECONFIG => keys.renewed_kubeconfig(old, component),
                None if file == CLIENT_CA => certificates_in(old).next().map(|first| {
                    old.replacen(
                        first,
                        keys.credential(KUBECONFIG_CA).certificate.trim_end(),
                        1,
                    )
                }),
                None => None,
            };
            (file.clone(), new.unwrap_or_else(|| old.clone()))
        };
        Self(self.0.iter().map(renewed).collect())
    }

    /// What a `running` revision, which may end in a restart mark, becomes with these renewed
    /// files. `None` if the program need not restart: only a kubeconfig is not read again.
    pub fn revision_after_renewal(&self, running: &str) -> Option<String> {
        let revision = self.revision() + running.get(DIGITS..)?;
        (self.0.contains_key(KUBECONFIG) && revision != running).then_some(revision)
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;
    use crate::{
        components,
        fixtures::{now, settings, site},
    };

    #[test]
    fn renewing_files_without_a_spec_gives_what_the_spec_would() {
        let keys = Keys::default().complete(&settings(), &site(), now());
        let (keys, later) = (keys.unwrap(), now() + SignedDuration::from_hours(24 * 400));
        let mut revoked = keys.clone();
        revoked
            .revoke_kubeconfigs(Some(&"now".to_owned()), later)
            .unwrap();
        let renewed = revoked.renewed(None, later).unwrap();
        assert!(renewed.expiries().all(|(_, end)| end > later.as_second()));
        assert!(renewed == renewed.complete(&settings(), &site(), later).unwrap());

        let [before, after] = [&keys, &renewed].map(|keys| components(&settings(), &site(), keys));
        for (before, after) in std::iter::zip(before, after) {
            let files = before.files.renewed(&before.name(), &renewed);
            assert!(files == after.files, "{}", before.name());
            let [old, new] = [before, after].map(|it| it.files.revision() + "mark");
            assert_eq!(files.revision_after_renewal(&old).unwrap_or(old), new);
        }
    }
}
