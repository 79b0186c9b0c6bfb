//! Reading all keys at one revision, and writing them into an empty etcd.

use std::{
    collections::{HashMap, hash_map::Entry},
    time::Duration,
};

use prost::Message;
use tonic::Code;

use super::{
    BULK_LIMIT, CALL_LIMIT, Etcd, EtcdError,
    messages::{
        Empty, Lease, LeaseGrantRequest, LeaseTimeToLiveRequest, PutRequest, RangeRequest,
        RangeResponse, RequestOp, TxnRequest,
    },
};
use crate::store::archive::Record;

const RANGE: &str = "/etcdserverpb.KV/Range";
const KEYS_PER_READ: i64 = 256;
/// The API server's note of its last compaction, which is about revisions that a restore leaves behind.
const COMPACTION_NOTE: &[u8] = b"compact_rev_key";
/// etcd takes 128 operations and 1.5 MiB in a request.
const PUTS_PER_WRITE: usize = 128;
const BYTES_PER_WRITE: usize = 1 << 20;
/// Enough to sit out an election.
const ATTEMPTS: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Every key from `key` on.
fn from(key: Vec<u8>) -> RangeRequest {
    RangeRequest {
        key,
        range_end: vec![0],
        ..RangeRequest::default()
    }
}

impl Etcd {
    /// The latest revision that a quorum agrees on, and how many keys there are.
    pub async fn extent(&self) -> Result<(i64, u64), EtcdError> {
        let request = RangeRequest {
            count_only: true,
            ..from(vec![0])
        };
        let answer: RangeResponse = self.call(RANGE, request, CALL_LIMIT).await?;
        Ok((answer.header.revision, answer.count.unsigned_abs()))
    }

    pub fn dump(&self, revision: i64) -> Dump<'_> {
        Dump {
            etcd: self,
            revision,
            next_key: Some(vec![0]),
            seconds_left: HashMap::new(),
        }
    }

    pub fn loader(&self) -> Loader<'_> {
        Loader {
            etcd: self,
            leases: HashMap::new(),
        }
    }

    /// For calls that do no harm if they take effect twice.
    async fn insist<Answer: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: impl Message + Clone + 'static,
    ) -> Result<Answer, EtcdError> {
        for _ in 1..ATTEMPTS {
            match self.call(path, request.clone(), BULK_LIMIT).await {
                Err(error) if error.has_code(Code::Unavailable) => {
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                outcome => return outcome,
            }
        }
        self.call(path, request, BULK_LIMIT).await
    }
}

/// The keys as they were at one revision, whatever is written meanwhile.
pub struct Dump<'a> {
    etcd: &'a Etcd,
    revision: i64,
    next_key: Option<Vec<u8>>,
    /// By lease.
    seconds_left: HashMap<i64, u32>,
}

impl Dump<'_> {
    /// The next keys in order, or `None` after the last.
    pub async fn read(&mut self) -> Result<Option<Vec<Record>>, EtcdError> {
        let Some(key) = self.next_key.take() else {
            return Ok(None);
        };
        let request = RangeRequest {
            limit: KEYS_PER_READ,
            revision: self.revision,
            ..from(key)
        };
        let answer: RangeResponse = self.etcd.insist(RANGE, request).await?;
        let last = answer.kvs.last().filter(|_| answer.more);
        self.next_key = last.map(|last| [&last.key[..], &[0]].concat());
        let mut records = Vec::new();
        for stored in answer.kvs {
            if stored.key != COMPACTION_NOTE {
                records.push(Record {
                    seconds_left: self.seconds_left(stored.lease).await?,
                    key: stored.key,
                    value: stored.value,
                });
            }
        }
        Ok(Some(records))
    }

    async fn seconds_left(&mut self, id: i64) -> Result<u32, EtcdError> {
        Ok(match self.seconds_left.entry(id) {
            _ if id == 0 => 0,
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => {
                let path = "/etcdserverpb.Lease/LeaseTimeToLive";
                let lease: Lease = self
                    .etcd
                    .insist(path, LeaseTimeToLiveRequest { id })
                    .await?;
                // One that has just run out must not turn into "for ever".
                *unknown.insert(lease.ttl.max(1).try_into().unwrap_or(u32::MAX))
            }
        })
    }
}

pub struct Loader<'a> {
    etcd: &'a Etcd,
    /// By the seconds that their keys had left.
    leases: HashMap<u32, i64>,
}

impl Loader<'_> {
    pub async fn write(&mut self, records: Vec<Record>) -> Result<(), EtcdError> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for record in records {
            let size = record.encoded_len();
            if batch.len() == PUTS_PER_WRITE || bytes + size > BYTES_PER_WRITE {
                self.commit(&std::mem::take(&mut batch)).await?;
                bytes = 0;
            }
            bytes += size;
            batch.push(record);
        }
        self.commit(&batch).await
    }

    async fn commit(&mut self, batch: &[Record]) -> Result<(), EtcdError> {
        match self.put(batch).await {
            // The load has outlasted a lease.
            Err(error) if error.has_code(Code::NotFound) => {
                self.leases.clear();
                self.put(batch).await
            }
            outcome => outcome,
        }
    }

    async fn put(&mut self, batch: &[Record]) -> Result<(), EtcdError> {
        let mut success = Vec::new();
        for record in batch {
            let put = PutRequest {
                key: record.key.clone(),
                value: record.value.clone(),
                lease: self.lease(record.seconds_left).await?,
            };
            success.push(RequestOp { put });
        }
        let request = TxnRequest { success };
        let _: Empty = self.etcd.insist("/etcdserverpb.KV/Txn", request).await?;
        Ok(())
    }

    async fn lease(&mut self, seconds: u32) -> Result<i64, EtcdError> {
        Ok(match self.leases.entry(seconds) {
            _ if seconds == 0 => 0,
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => {
                let (path, ttl) = ("/etcdserverpb.Lease/LeaseGrant", seconds.into());
                let lease: Lease = self.etcd.insist(path, LeaseGrantRequest { ttl }).await?;
                *unknown.insert(lease.id)
            }
        })
    }
}
