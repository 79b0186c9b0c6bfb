//! The documents by which STS checks a cluster's tokens, in the operator's S3 bucket.

use aws_sdk_s3::primitives::ByteStream;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_reconcile::ObjectKey;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use super::accounts::{Accounts, infra_id, options};
use crate::error::{Class, Error, Result, call, unless};
use crate::roles::{BUCKET_CONFIG_MAP, Issuer};

/// The cluster's issuer, if its documents are the operator's to keep.
///
/// Whoever sets an issuer's keys can assume its roles. So a cluster gets only the place that is
/// named after it, and only if no older cluster names that place too.
async fn kept_here(accounts: &Accounts, cluster: &HostedCluster) -> Result<Option<Issuer>> {
    let Some(issuer) = Issuer::parse(cluster.spec.issuer_url()) else {
        return Ok(None);
    };
    let (namespace, name) = BUCKET_CONFIG_MAP;
    let config = accounts
        .management()
        .get::<ConfigMap>(namespace, name)
        .await?;
    let config = config.and_then(|config| config.data).unwrap_or_default();
    if (config.get("name"), config.get("region")) != (Some(&issuer.bucket), Some(&issuer.region)) {
        return Ok(None);
    }
    if issuer.infra_id != infra_id(cluster)? {
        return Err(Error::invalid(
            "spec.issuerURL is in the operator's bucket, so it must end in spec.infraID",
        ));
    }
    // Of two that were made in the same second, one that has published goes first.
    let rank = |it: &HostedCluster| {
        (
            it.metadata.creation_timestamp.clone(),
            !super::cluster::has_published(it),
            ObjectKey::of(it),
        )
    };
    let rivals = (accounts.clusters())
        .index("issuer", |it| {
            vec![ObjectKey::new("", it.spec.issuer_url())]
        })
        .get(&ObjectKey::new("", issuer.url()));
    let mut rivals = rivals
        .iter()
        .filter(|it| options(it).is_some() && ObjectKey::of(&***it) != ObjectKey::of(cluster));
    if rivals.any(|it| rank(it) < rank(cluster)) {
        return Err(Error::invalid(
            "an older HostedCluster has the same spec.issuerURL; give each cluster its own infraID",
        ));
    }
    Ok(Some(issuer))
}

/// Writes the documents that differ. Returns the keys' IDs, or `None` if the issuer is someone else's to keep.
pub(super) async fn publish(
    accounts: &Accounts,
    cluster: &HostedCluster,
) -> Result<Option<Vec<String>>> {
    let Some(issuer) = kept_here(accounts, cluster).await? else {
        return Ok(None);
    };
    let keys = accounts.key_set(cluster).await?;
    let algorithms = keys["keys"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|key| key["alg"].as_str());
    let discovery = json!({
        "issuer": issuer.url(),
        "jwks_uri": format!("{}/openid/v1/jwks", issuer.url()),
        "response_types_supported": ["id_token"],
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": std::collections::BTreeSet::from_iter(algorithms),
    });
    let aws = accounts.own(&issuer.region).await;
    for (key, document) in issuer
        .documents()
        .into_iter()
        .zip([discovery.to_string(), keys.to_string()])
    {
        let stored = match call(
            "GetObject",
            aws.s3()
                .get_object()
                .bucket(&issuer.bucket)
                .key(&key)
                .send(),
        )
        .await
        {
            Ok(object) => object.body.collect().await.ok().map(|bytes| bytes.to_vec()),
            // Without the right to list the bucket, S3 denies what does not exist.
            Err(error) if matches!(error.class, Class::Gone | Class::NotAllowed) => None,
            Err(error) => return Err(error),
        };
        if stored.as_deref() != Some(document.as_bytes()) {
            let request = aws
                .s3()
                .put_object()
                .bucket(&issuer.bucket)
                .key(key)
                .content_type("application/json");
            let written = call(
                "PutObject",
                request.body(ByteStream::from(document.into_bytes())).send(),
            )
            .await;
            written.map_err(|error| {
                error.about(format_args!(
                    "bucket {}, with the operator's credentials",
                    issuer.bucket
                ))
            })?;
        }
    }
    let ids = keys["keys"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|key| key["kid"].as_str());
    Ok(Some(ids.map(str::to_owned).collect()))
}

pub(super) async fn withdraw(accounts: &Accounts, cluster: &HostedCluster) -> Result<()> {
    // What a cluster may not publish is another's.
    let Some(issuer) = unless(Class::Invalid, kept_here(accounts, cluster).await)?.flatten() else {
        return Ok(());
    };
    let aws = accounts.own(&issuer.region).await;
    for key in issuer.documents() {
        let request = aws.s3().delete_object().bucket(&issuer.bucket).key(key);
        unless(Class::Gone, call("DeleteObject", request.send()).await)?;
    }
    Ok(())
}
