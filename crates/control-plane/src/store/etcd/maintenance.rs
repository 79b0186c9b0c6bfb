//! What the operator does to an etcd. Only the leading operator changes anything.

use std::time::Duration;

use prost::Message;
use tonic::Code;

use super::{
    BULK_LIMIT, CALL_LIMIT, Etcd, EtcdError,
    messages::{
        ALARM_DEACTIVATE, AlarmRequest, AlarmResponse, CompactionRequest, Empty, MemberAddRequest,
        MemberListResponse, MemberRemoveRequest, NO_SPACE, Status,
    },
};
use crate::Keys;

const ALARM: &str = "/etcdserverpb.Maintenance/Alarm";

impl Etcd {
    async fn change(
        &self,
        path: &'static str,
        request: impl Message + 'static,
        limit: Duration,
    ) -> Result<(), EtcdError> {
        if !hostel_reconcile::leader::may_write() {
            return Err(EtcdError::NotLeader);
        }
        self.call::<Empty>(path, request, limit).await.map(drop)
    }

    pub(in crate::store) async fn status(&self) -> Result<Status, EtcdError> {
        let path = "/etcdserverpb.Maintenance/Status";
        self.call(path, Empty {}, CALL_LIMIT).await
    }

    /// The members that have reached their quota. While there is one, the cluster takes no writes.
    pub(in crate::store) async fn full_members(&self) -> Result<Vec<u64>, EtcdError> {
        let answer: AlarmResponse = self
            .call(ALARM, AlarmRequest::default(), CALL_LIMIT)
            .await?;
        let full = answer.alarms.iter().filter(|it| it.alarm == NO_SPACE);
        Ok(full.map(|alarm| alarm.member_id).collect())
    }

    pub(in crate::store) async fn clear_alarm(&self, member_id: u64) -> Result<(), EtcdError> {
        let request = AlarmRequest {
            action: ALARM_DEACTIVATE,
            member_id,
            alarm: NO_SPACE,
        };
        self.change(ALARM, request, CALL_LIMIT).await
    }

    /// Drops all history before `revision`, and returns when this member has done so.
    pub(in crate::store) async fn compact(&self, revision: i64) -> Result<(), EtcdError> {
        let request = CompactionRequest {
            revision,
            physical: true,
        };
        match (self.change("/etcdserverpb.KV/Compact", request, BULK_LIMIT)).await {
            // It has been compacted that far already.
            Err(error) if error.has_code(Code::OutOfRange) => Ok(()),
            outcome => outcome,
        }
    }

    /// The member serves nothing meanwhile.
    pub(in crate::store) async fn defragment(&self) -> Result<(), EtcdError> {
        let path = "/etcdserverpb.Maintenance/Defragment";
        self.change(path, Empty {}, BULK_LIMIT).await
    }

    async fn await_new_member(&self, peer_url: &str) -> Result<(), EtcdError> {
        // A member lists what it has applied, so it must first catch up with the quorum.
        self.extent().await?;
        let path = "/etcdserverpb.Cluster/MemberList";
        let list: MemberListResponse = self.call(path, Empty {}, CALL_LIMIT).await?;
        let peer_urls = vec![peer_url.to_owned()];
        match list.members.iter().find(|it| it.peer_urls == peer_urls) {
            Some(awaited) if awaited.name.is_empty() => return Ok(()),
            Some(lost) => {
                let (path, id) = ("/etcdserverpb.Cluster/MemberRemove", lost.id);
                (self.change(path, MemberRemoveRequest { id }, CALL_LIMIT)).await?;
            }
            None => {}
        }
        let path = "/etcdserverpb.Cluster/MemberAdd";
        (self.change(path, MemberAddRequest { peer_urls }, CALL_LIMIT)).await
    }
}

/// Makes the cluster expect a member without data at `peer_url`, in place of the one that was there.
/// `others` are the client addresses of the rest.
pub async fn replace_member(
    others: &[String],
    keys: &Keys,
    peer_url: &str,
) -> Result<(), EtcdError> {
    let mut failure = EtcdError::Connect("it has no other member".to_owned());
    for address in others {
        match Etcd::connect(address, keys).await {
            Ok(etcd) => return etcd.await_new_member(peer_url).await,
            Err(error) => failure = error,
        }
    }
    Err(failure)
}
