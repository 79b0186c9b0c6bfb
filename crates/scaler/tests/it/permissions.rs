//! A user with exactly the permissions that the standalone scaler's manual lists.

use hostel_testkit::{ApiServer, eventually};
use k8s_openapi::api::core::v1::Node;
use kube::Api;

pub const USER: &str = "scaler";
const MANUAL: &str = include_str!("../../../../docs/guides/scaler-standalone.md");
const BINDING: &str = "
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: hostel-scaler}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hostel-scaler}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: scaler}]
";

pub async fn grant(server: &ApiServer) {
    let (_, rest) = MANUAL.split_once("```yaml").unwrap();
    let (role, _) = rest.split_once("```").unwrap();
    server.apply_yaml("", role).await;
    server.apply_yaml("", BINDING).await;
    let nodes = Api::<Node>::all(server.client_as(USER, &[]));
    eventually("the permissions to take effect", || async {
        nodes.list(&Default::default()).await.ok()
    })
    .await;
}
