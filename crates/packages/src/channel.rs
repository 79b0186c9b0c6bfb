//! Where conda-forge is and how to reach it. rattler does not read conda's settings, so this does.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rattler_conda_types::ChannelConfig;
use serde::Deserialize;
use url::Url;

use crate::error::{Error, failed_to, root_cause};

const NAME: &str = "conda-forge";

#[derive(Clone)]
pub(crate) struct Channel {
    base: Url,
    extra_ca: Option<PathBuf>,
    proxy: Option<String>,
}

/// The keys of `.condarc` and `.mambarc` that bear on a download.
#[derive(Default, Deserialize)]
struct Condarc {
    channel_alias: Option<String>,
    channels: Option<Vec<String>>,
    custom_channels: Option<BTreeMap<String, String>>,
    mirrored_channels: Option<BTreeMap<String, Vec<String>>>,
    proxy_servers: Option<BTreeMap<String, Option<String>>>,
    /// A CA file, or a switch that hostel does not follow.
    ssl_verify: Option<serde_json::Value>,
}

impl Condarc {
    fn read(path: &Path) -> Result<Self, Error> {
        let Ok(text) = std::fs::read_to_string(path) else {
            return Ok(Self::default());
        };
        let parsed =
            serde_saphyr::from_str::<Option<Self>>(&text).map_err(|error| Error::Settings {
                origin: path.display().to_string(),
                // The parser's own message quotes the file, which may hold passwords.
                reason: match error.location() {
                    Some(at) => format!("line {} is not valid conda configuration", at.line()),
                    None => "not valid conda configuration".to_owned(),
                },
            })?;
        Ok(parsed.unwrap_or_default())
    }

    fn mirror(&self) -> Option<String> {
        let mirrored = || self.mirrored_channels.as_ref()?.get(NAME)?.first().cloned();
        let custom = || {
            self.custom_channels
                .as_ref()?
                .get(NAME)
                .map(|server| channel_on(server))
        };
        let is_mirror =
            |url: &&String| url.contains("://") && url.trim_end_matches('/').ends_with(NAME);
        let listed = || self.channels.as_ref()?.iter().find(is_mirror).cloned();
        mirrored()
            .or_else(custom)
            .or_else(listed)
            .or_else(|| self.channel_alias.as_deref().map(channel_on))
    }
}

fn channel_on(server: &str) -> String {
    format!("{}/{NAME}", server.trim_end_matches('/'))
}

impl Channel {
    pub fn from_env() -> Result<Self, Error> {
        let mut files: Vec<PathBuf> = crate::path_variable("CONDARC").into_iter().collect();
        if let Some(home) = std::env::home_dir() {
            let names = [
                ".mambarc",
                ".condarc",
                ".conda/.condarc",
                ".config/conda/.condarc",
            ];
            files.extend(names.map(|name| home.join(name)));
        }
        files.extend(["/etc/conda/.condarc", "/etc/conda/condarc"].map(PathBuf::from));
        Self::resolve(
            |name| std::env::var(name).ok().filter(|value| !value.is_empty()),
            &files,
        )
    }

    /// Variables come before files, and earlier files before later ones.
    pub fn resolve(
        variable: impl Fn(&str) -> Option<String>,
        files: &[PathBuf],
    ) -> Result<Self, Error> {
        let from_variable = |name: &str| Some((name.to_owned(), variable(name)?));
        let mut mirror = from_variable("HOSTEL_CONDA_CHANNEL").or_else(|| {
            from_variable("CONDA_CHANNEL_ALIAS").map(|(name, server)| (name, channel_on(&server)))
        });
        let mut ssl_verify = variable("CONDA_SSL_VERIFY");
        let mut proxies = BTreeMap::new();
        for path in files {
            let file = Condarc::read(path)?;
            mirror = mirror.or_else(|| Some((path.display().to_string(), file.mirror()?)));
            ssl_verify =
                ssl_verify.or_else(|| Some(file.ssl_verify.as_ref()?.as_str()?.to_owned()));
            for (scheme, proxy) in file.proxy_servers.unwrap_or_default() {
                proxies.entry(scheme).or_insert(proxy);
            }
        }
        let (origin, address) = mirror.unwrap_or_else(|| {
            let default = ChannelConfig::default_with_root_dir(PathBuf::new()).channel_alias;
            (
                "the default channel".to_owned(),
                channel_on(default.as_str()),
            )
        });
        let base = Self::at(origin, &address)?.base;
        Ok(Self {
            proxy: proxies.remove(base.scheme()).flatten(),
            extra_ca: ssl_verify
                .filter(|value| value.contains('/'))
                .map(PathBuf::from),
            base,
        })
    }

    /// Any server, with none of conda's settings. `origin` says where `address` came from.
    pub fn at(origin: String, address: &str) -> Result<Self, Error> {
        let base = Url::parse(address)
            .ok()
            .filter(|url| ["https", "http", "file"].contains(&url.scheme()));
        let base = base.ok_or_else(|| Error::Settings {
            origin,
            reason: "a mirror must be an https://, http:// or file:// URL".to_owned(),
        })?;
        Ok(Self {
            base,
            extra_ca: None,
            proxy: None,
        })
    }

    pub fn url_of(&self, directory: &str, file: &str) -> Url {
        let mut url = self.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(directory.split('/')).push(file);
        }
        url
    }

    /// reqwest itself follows the proxy variables, `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    pub fn client(&self) -> Result<reqwest::Client, Error> {
        let invalid = |origin: &'static str| {
            move |error: reqwest::Error| Error::Settings {
                origin: origin.to_owned(),
                reason: root_cause(&error.without_url()),
            }
        };
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("hostel/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(Duration::from_secs(20))
            .read_timeout(Duration::from_secs(60));
        if matches!(
            self.base.host_str(),
            Some("localhost" | "127.0.0.1" | "[::1]")
        ) {
            builder = builder.no_proxy();
        } else if let Some(proxy) = &self.proxy {
            let proxy = reqwest::Proxy::all(proxy).map_err(invalid("conda's proxy_servers"))?;
            builder = builder.proxy(proxy.no_proxy(reqwest::NoProxy::from_env()));
        }
        if let Some(path) = &self.extra_ca {
            let pem =
                std::fs::read(path).map_err(failed_to("read conda's ssl_verify file", path))?;
            let certificates = reqwest::Certificate::from_pem_bundle(&pem)
                .map_err(invalid("conda's ssl_verify"))?;
            builder = builder.tls_certs_merge(certificates);
        }
        builder.build().map_err(invalid(
            "cannot set up HTTPS (is ca-certificates installed?)",
        ))
    }
}

/// The URL without its password, query or conda token (`/t/TOKEN/`).
pub(crate) fn printable(url: &Url) -> String {
    let mut segments: Vec<&str> = url.path().split('/').collect();
    let after_t = segments
        .iter()
        .position(|&segment| segment == "t")
        .map(|at| at + 1);
    if let Some(token) = after_t.and_then(|at| segments.get_mut(at)) {
        *token = "***";
    }
    let host = &url[url::Position::BeforeHost..url::Position::AfterPort];
    format!("{}://{host}{}", url.scheme(), segments.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(variables: &[(&str, &str)], condarc: &str) -> Result<Channel, Error> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, condarc).unwrap();
        let variable = |name: &str| {
            variables
                .iter()
                .find(|pair| pair.0 == name)
                .map(|pair| pair.1.to_owned())
        };
        Channel::resolve(variable, &[file.path().to_owned()])
    }

    fn url(variables: &[(&str, &str)], condarc: &str) -> String {
        resolve(variables, condarc)
            .unwrap()
            .url_of("linux-64", "a.conda")
            .to_string()
    }

    #[test]
    fn each_way_to_name_a_mirror_works() {
        let expected = "https://m.example/conda-forge/linux-64/a.conda";
        for condarc in [
            "channel_alias: https://m.example/",
            "channels: [defaults, 'https://m.example/conda-forge/']",
            "custom_channels: {conda-forge: 'https://m.example'}\nchannel_alias: https://other.example",
            "mirrored_channels: {conda-forge: ['https://m.example/conda-forge']}\nssl_verify: false",
        ] {
            assert_eq!(url(&[], condarc), expected, "{condarc}");
        }
        let file = "channel_alias: https://other.example";
        assert_eq!(
            url(&[("CONDA_CHANNEL_ALIAS", "https://m.example")], file),
            expected
        );
        assert_eq!(
            url(
                &[("HOSTEL_CONDA_CHANNEL", "https://m.example/conda-forge")],
                file
            ),
            expected
        );
    }

    #[test]
    fn without_settings_the_default_channel_is_used() {
        for condarc in [
            "",
            "# nothing\n",
            "channels: [conda-forge]\nauto_activate: false",
        ] {
            let url = url(&[], condarc);
            assert!(
                url.starts_with("https://") && url.ends_with("/conda-forge/linux-64/a.conda"),
                "{url}"
            );
        }
    }

    #[test]
    fn proxy_and_ca_come_from_condarc() {
        let channel = resolve(
            &[],
            "proxy_servers: {https: 'http://p.example:3128'}\nssl_verify: /ca.pem",
        )
        .unwrap();
        assert_eq!(channel.proxy.as_deref(), Some("http://p.example:3128"));
        assert_eq!(channel.extra_ca, Some("/ca.pem".into()));
    }

    #[test]
    fn messages_name_the_setting_and_hide_secrets() {
        let error = resolve(&[("HOSTEL_CONDA_CHANNEL", "m.example")], "")
            .err()
            .unwrap();
        assert!(error.to_string().starts_with("HOSTEL_CONDA_CHANNEL: "));
        let error = resolve(&[], "channel_alias: [https://u:secret@m.example]")
            .err()
            .unwrap()
            .to_string();
        assert!(
            error.contains("line 1") && !error.contains("secret"),
            "{error}"
        );
        let url =
            Url::parse("https://u:secret@m.example:8/t/secret/conda-forge?key=secret").unwrap();
        assert_eq!(printable(&url), "https://m.example:8/t/***/conda-forge");
    }
}
