//! OpenShift's kinds. Their bodies stay JSON, so that a copy keeps the fields that we do not know.

use std::borrow::Cow;

use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use kube::api::{ObjectMeta, TypeMeta};
use serde::{Deserialize, Serialize};
use serde_json::Value;

macro_rules! kind {
    ($kind:ident, $group:literal, $version:literal, $plural:literal, $scope:ty) => {
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $kind {
            #[serde(flatten)]
            pub types: Option<TypeMeta>,
            pub metadata: ObjectMeta,
            pub spec: Value,
            #[serde(skip_serializing)]
            pub status: Value,
        }

        impl kube::Resource for $kind {
            type DynamicType = ();
            type Scope = $scope;

            fn kind((): &()) -> Cow<'_, str> {
                stringify!($kind).into()
            }

            fn group((): &()) -> Cow<'_, str> {
                $group.into()
            }

            fn version((): &()) -> Cow<'_, str> {
                $version.into()
            }

            fn plural((): &()) -> Cow<'_, str> {
                $plural.into()
            }

            fn meta(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

kind!(
    ClusterVersion,
    "config.openshift.io",
    "v1",
    "clusterversions",
    ClusterResourceScope
);
kind!(
    MachineSet,
    "machine.openshift.io",
    "v1beta1",
    "machinesets",
    NamespaceResourceScope
);
kind!(
    Machine,
    "machine.openshift.io",
    "v1beta1",
    "machines",
    NamespaceResourceScope
);
