//! Choosing backups in a store, and taking their clusters over from another management cluster.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, ensure};
use hostel_reconcile::{Connection, ObjectKey};
use jiff::Timestamp;

use super::Verified;
use crate::{
    Identities, Store,
    catalog::{self, Claim, Entry, Receipt, management_id},
};

/// A backup in a store, which has been read back when it was made.
pub struct Stored<'a> {
    store: &'a Store,
    pub entry: Entry,
    receipt: Receipt,
    /// The one before a final backup.
    earlier: Option<Entry>,
    /// The newest backup of another cluster that had the same name.
    namesake: Option<Timestamp>,
}

impl Store {
    /// Of each cluster, the newest backup up to `at`. Without a `name`, clusters that were deleted are left out.
    pub async fn choose(
        &self,
        namespace: Option<&str>,
        name: Option<&str>,
        at: Option<Timestamp>,
    ) -> Result<Vec<Stored<'_>>> {
        let directory: String = namespace
            .into_iter()
            .chain(name)
            .map(|it| format!("{it}/"))
            .collect();
        let good = catalog::good(&self.list(&directory).await?);
        let early_enough = good.iter().filter(|it| at.is_none_or(|at| it.time <= at));
        let mut chosen = Vec::new();
        for entry in BTreeMap::from_iter(early_enough.map(|it| (&it.cluster, it))).into_values() {
            let receipt = self.get_json::<Receipt>(&entry.receipt()).await?;
            let receipt = receipt.filter(|it| name.is_some() || !it.is_final);
            let Some(receipt) = receipt else { continue };
            let before = || {
                good.range(..entry)
                    .rev()
                    .take_while(|it| it.cluster == entry.cluster)
            };
            chosen.push(Stored {
                store: self,
                earlier: before()
                    .find(|it| it.id == entry.id && receipt.is_final)
                    .cloned(),
                namesake: before().find(|it| it.id != entry.id).map(|it| it.time),
                entry: entry.clone(),
                receipt,
            });
        }
        let oldest = good.iter().map(|it| it.time).min().filter(|_| at.is_some());
        let hint = oldest
            .map(|it| format!("; the oldest is from {it}"))
            .unwrap_or_default();
        ensure!(
            !chosen.is_empty(),
            "{} has no such backup{hint}",
            self.locate(&directory)
        );
        Ok(chosen)
    }
}

impl Stored<'_> {
    pub async fn open(&self, identities: &Identities) -> Result<Verified> {
        let mut verified = self.read(&self.entry, identities).await?;
        // Pools and their inputs that were deleted together with the cluster went before its final backup.
        if let Some(earlier) = &self.earlier {
            match self.read(earlier, identities).await {
                Ok(before) => {
                    let added = verified.contents.add_inputs_of(before.contents);
                    let remark = |item| {
                        format!(
                            "{item} was gone by the final backup, and is taken from that of {}",
                            earlier.time
                        )
                    };
                    verified.remarks.extend(added.into_iter().map(remark));
                }
                Err(error) => verified.remarks.push(format!(
                    "pools that were deleted with the cluster may be missing: {error:#}"
                )),
            }
        }
        let remark = |time| {
            format!("an earlier cluster had this name; for its newest backup, give --at {time}")
        };
        verified.remarks.extend(self.namesake.map(remark));
        Ok(verified)
    }

    async fn read(&self, entry: &Entry, identities: &Identities) -> Result<Verified> {
        let place = self.store.locate(&entry.data());
        let file = self
            .store
            .get(&entry.data())
            .await?
            .with_context(|| format!("{place} is gone; try again"))?;
        let verified = Verified::read(file, place.clone(), identities)
            .with_context(|| format!("cannot use {place}"))?;
        let holds = ObjectKey::of(&verified.contents.cluster.object);
        ensure!(
            holds == self.entry.cluster,
            "{place} holds another cluster, {holds}"
        );
        Ok(verified)
    }

    /// Whether another management cluster may still be serving it.
    pub async fn is_anothers(&self, management: &Connection) -> Result<bool> {
        let claim = self.store.get_json::<Claim>(&self.entry.claim()).await?;
        Ok(claim
            .as_ref()
            .map_or(&self.receipt.management, |it| &it.management)
            != &management_id(management).await?)
    }

    pub(super) async fn claim(&self, management: &Connection) -> Result<()> {
        let claim = Claim {
            management: management_id(management).await?,
            time: Timestamp::now(),
        };
        self.store.put_json(&self.entry.claim(), &claim).await
    }
}
