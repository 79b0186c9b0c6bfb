//! KubeletConfig and ContainerRuntimeConfig.

use hostel_api::quantity::Quantity;
use serde_json::{Map, Value};

use crate::{
    document::Fragment,
    error::{Error, Result},
    fields::{Fields, prune, typed},
};

/// Settings that a node needs as the agent makes them, to join and to stay authenticated.
const MANAGED: &str = "authentication authorization cgroupDriver cgroupRoot clusterDNS \
    clusterDomain containerRuntimeEndpoint imageServiceEndpoint providerID registerNode \
    registerWithTaints rotateCertificates serverTLSBootstrap tlsCertFile tlsPrivateKeyFile";

/// The other fields of KubeletConfiguration. The kubelet skips one that it does not know with
/// no more than a line in its log, so hostel says so on the pool.
const KNOWN: &str = "address allowedUnsafeSysctls cgroupsPerQOS \
    configMapAndSecretChangeDetectionStrategy containerLogMaxFiles containerLogMaxSize \
    containerLogMaxWorkers containerLogMonitorInterval contentType cpuCFSQuota cpuCFSQuotaPeriod \
    cpuManagerPolicy cpuManagerPolicyOptions cpuManagerReconcilePeriod crashLoopBackOff \
    enableContentionProfiling enableControllerAttachDetach enableDebugFlagsHandler \
    enableDebuggingHandlers enableProfilingHandler enableServer enableSystemLogHandler \
    enableSystemLogQuery enforceNodeAllocatable eventBurst eventRecordQPS evictionHard \
    evictionMaxPodGracePeriod evictionMinimumReclaim evictionPressureTransitionPeriod evictionSoft \
    evictionSoftGracePeriod failCgroupV1 failSwapOn featureGates fileCheckFrequency hairpinMode \
    healthzBindAddress healthzPort httpCheckFrequency imageGCHighThresholdPercent \
    imageGCLowThresholdPercent imageMaximumGCAge imageMinimumGCAge \
    imagePullCredentialsVerificationPolicy iptablesDropBit iptablesMasqueradeBit \
    kernelMemcgNotification kubeAPIBurst kubeAPIQPS kubeReserved kubeReservedCgroup kubeletCgroups \
    localStorageCapacityIsolation logging makeIPTablesUtilChains maxOpenFiles \
    maxParallelImagePulls maxPods memoryManagerPolicy memorySwap memoryThrottlingFactor \
    mergeDefaultEvictionSettings nodeLeaseDurationSeconds nodeStatusMaxImages \
    nodeStatusReportFrequency nodeStatusUpdateFrequency oomScoreAdj podCIDR podLogsDir \
    podPidsLimit podsPerCore port preloadedImagesVerificationAllowlist protectKernelDefaults \
    qosReserved readOnlyPort registryBurst registryPullQPS reservedMemory reservedSystemCPUs \
    resolvConf runOnce runtimeRequestTimeout seccompDefault serializeImagePulls \
    showHiddenMetricsForVersion shutdownGracePeriod shutdownGracePeriodByPodPriority \
    shutdownGracePeriodCriticalPods singleProcessOOMKill staticPodPath staticPodURL \
    staticPodURLHeader streamingConnectionIdleTimeout syncFrequency systemCgroups systemReserved \
    systemReservedCgroup tlsCipherSuites tlsMinVersion topologyManagerPolicy \
    topologyManagerPolicyOptions topologyManagerScope tracing userNamespaces volumePluginDir \
    volumeStatsAggPeriod";

const LOG_LEVELS: [&str; 7] = ["panic", "fatal", "error", "warn", "info", "debug", "trace"];

fn lists(names: &str, name: &str) -> bool {
    names.split_whitespace().any(|listed| listed == name)
}

pub(crate) fn kubelet_config(spec: &mut Fields, unused: &mut Vec<String>) -> Result<Fragment> {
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
    for name in kubelet.keys() {
        let place = format!("spec.kubeletConfig.{name}");
        if lists(MANAGED, name) {
            return Err(Error::at(place, "is managed by hostel; remove it"));
        } else if !lists(KNOWN, name) {
            unused.push(format!(
                "{place} (not a known kubelet setting; passed on as it is)"
            ));
        }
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
    unused.extend(settings.unused());
    Ok(fragment)
}
