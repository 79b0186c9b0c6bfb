//! KubeletConfig and ContainerRuntimeConfig.

mod gates;
mod rules;
mod schema;

use hostel_api::{quantity::Quantity, version::KubeVersion};
use serde_json::{Map, Value};

use self::{gates::Gates, rules::Rules};
use crate::{
    document::Fragment,
    error::{Error, Result},
    fields::{Fields, lists, prune, typed},
};

/// Settings that a node needs as the agent makes them, to join and to stay authenticated.
const MANAGED: &str = "authentication authorization cgroupDriver cgroupRoot clusterDNS \
    clusterDomain containerRuntimeEndpoint imageServiceEndpoint providerID registerNode \
    registerWithTaints rotateCertificates serverTLSBootstrap tlsCertFile tlsPrivateKeyFile";

/// The fields of a ContainerRuntimeConfig's settings that hostel does not act on.
const IGNORED_RUNTIME_SETTINGS: &str =
    "additionalArtifactStores additionalImageStores additionalLayerStores overlaySize";

const LOG_LEVELS: [&str; 7] = ["panic", "fatal", "error", "warn", "info", "debug", "trace"];

/// A setting that would keep the kubelet from starting.
struct Fault {
    field: String,
    problem: String,
}

impl Fault {
    fn at(field: impl Into<String>, problem: impl ToString) -> Self {
        Self {
            field: field.into(),
            problem: problem.to_string(),
        }
    }
}

/// Refuses the settings that the kubelet of `version` would refuse, and those that it would skip
/// as misspelt. Returns the ones that may have no effect in this version.
pub(crate) fn check(settings: &Map<String, Value>, version: KubeVersion) -> Result<Vec<String>> {
    let place = |field: &str| format!("spec.kubeletConfig.{field}");
    let refuse = |fault: Fault| Error::at(place(&fault.field), fault.problem);
    let (mut settings, mut unused) = (settings.clone(), Vec::new());
    settings.retain(|name, _| {
        let later = schema::first_minor(name).filter(|first| *first > version.minor);
        unused
            .extend(later.map(|first| format!("{} (it needs Kubernetes 1.{first})", place(name))));
        later.is_none()
    });
    let unknown = schema::check(&settings).map_err(refuse)?;
    let settings = &Value::Object(settings);
    let gates = Gates::new(version.minor, &settings["featureGates"]);
    for field in unknown {
        if gates.are_known() {
            let problem = "is not a kubelet setting; correct or remove it";
            return Err(Error::at(place(&field), problem));
        }
        // A kubelet that hostel does not know may have it.
        let remark = "not a known kubelet setting; passed on as it is";
        unused.push(format!("{} ({remark})", place(&field)));
    }
    let minor = version.minor;
    let rules = Rules {
        settings,
        gates,
        minor,
    };
    rules.check().map_err(refuse)?;
    Ok(unused)
}

pub(crate) fn kubelet_config(spec: &mut Fields) -> Result<Fragment> {
    if !spec
        .take::<Map<String, Value>>("tlsSecurityProfile")?
        .is_empty()
    {
        let problem = "is not supported; set tlsMinVersion and tlsCipherSuites in kubeletConfig";
        return Err(Error::at("spec.tlsSecurityProfile", problem));
    }
    let mut settings = Value::Object(spec.take("kubeletConfig")?);
    prune(&mut settings, Value::is_null);
    let mut kubelet: Map<String, Value> = typed(settings, "spec.kubeletConfig")?;
    kubelet.remove("apiVersion");
    kubelet.remove("kind");
    if let Some(name) = kubelet.keys().find(|name| lists(MANAGED, name)) {
        let place = format!("spec.kubeletConfig.{name}");
        return Err(Error::at(place, "is managed by hostel; remove it"));
    }
    if let Some(level) = spec.take::<Option<u8>>("logLevel")?
        && let Value::Object(logging) = kubelet.entry("logging").or_insert(Map::new().into())
    {
        logging.entry("verbosity").or_insert(level.into());
    }
    Ok(Fragment {
        kubelet,
        ..Fragment::default()
    })
}

/// With containerd, the limits on processes and logs are the kubelet's to enforce.
pub(crate) fn runtime_config(spec: &mut Fields, unused: &mut Vec<String>) -> Result<Fragment> {
    let mut settings = spec.object("containerRuntimeConfig")?;
    let mut fragment = Fragment::default();
    if let Some(limit) = settings.take::<Option<i64>>("pidsLimit")? {
        fragment.kubelet.insert("podPidsLimit".into(), limit.into());
    }
    let size = match settings.take("logSizeMax")? {
        Value::Null => None,
        Value::String(text) => Some(text),
        other => Some(other.to_string()),
    };
    // OpenShift's tools write "0" for a size that was never set.
    if let Some(size) = size.filter(|size| size != "0") {
        if size.starts_with('-') || size.parse::<Quantity>().is_err() {
            return Err(Error::at(
                settings.path_of("logSizeMax"),
                "must be a size such as 50Mi",
            ));
        }
        fragment
            .kubelet
            .insert("containerLogMaxSize".into(), size.into());
    }
    match settings.take::<String>("logLevel")? {
        level if level.is_empty() => {}
        level if LOG_LEVELS.contains(&level.as_str()) => fragment.runtime_log_level = Some(level),
        _ => {
            let problem = format!("must be one of {}", LOG_LEVELS.join(", "));
            return Err(Error::at(settings.path_of("logLevel"), problem));
        }
    }
    if !matches!(
        settings.take::<String>("defaultRuntime")?.as_str(),
        "" | "runc"
    ) {
        unused.push(settings.path_of("defaultRuntime"));
    }
    unused.extend(settings.unused(IGNORED_RUNTIME_SETTINGS)?);
    Ok(fragment)
}
