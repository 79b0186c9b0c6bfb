//! The kubelet's `v1.PodResourcesLister`, with the fields that a report needs.

use std::{path::PathBuf, time::Duration};

use hostel_reconcile::describe;
use http::uri::PathAndQuery;
use prost::Message;
use tonic::{
    Request,
    client::Grpc,
    transport::{Channel, Endpoint},
};
use tonic_prost::ProstCodec;

const LIST: &str = "/v1.PodResourcesLister/List";
const ALLOCATABLE: &str = "/v1.PodResourcesLister/GetAllocatableResources";
const TIME_LIMIT: Duration = Duration::from_secs(10);
const LARGEST_ANSWER: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
#[error("cannot ask the kubelet at {}: {reason}", socket.display())]
pub struct KubeletError {
    socket: PathBuf,
    reason: String,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Allocatable {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<Devices>,
    #[prost(int64, repeated, tag = "2")]
    pub cpus: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    pub memory: Vec<Memory>,
}

#[derive(Clone, PartialEq, Message)]
struct Pods {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<Pod>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Pod {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub namespace: String,
    #[prost(message, repeated, tag = "3")]
    pub containers: Vec<Container>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Container {
    #[prost(message, repeated, tag = "2")]
    pub devices: Vec<Devices>,
    /// Only those that it has to itself.
    #[prost(int64, repeated, tag = "3")]
    pub cpus: Vec<i64>,
    #[prost(message, repeated, tag = "4")]
    pub memory: Vec<Memory>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Memory {
    #[prost(string, tag = "1")]
    pub resource: String,
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
    #[prost(message, optional, tag = "3")]
    pub place: Option<Place>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Devices {
    #[prost(string, tag = "1")]
    pub resource: String,
    #[prost(string, repeated, tag = "2")]
    pub ids: Vec<String>,
    #[prost(message, optional, tag = "3")]
    pub place: Option<Place>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Place {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<NodeId>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct NodeId {
    /// Negative for a device that belongs to no node.
    #[prost(int64, tag = "1")]
    pub id: i64,
}

pub(super) struct Kubelet {
    socket: PathBuf,
    /// Dropped with the first failure, since a kubelet that restarts makes a new socket.
    connected: Option<Grpc<Channel>>,
}

impl Kubelet {
    pub fn new(socket: PathBuf) -> Self {
        Self {
            socket,
            connected: None,
        }
    }

    pub async fn pods(&mut self) -> Result<Vec<Pod>, KubeletError> {
        Ok(self.ask::<Pods>(LIST).await?.pods)
    }

    pub async fn allocatable(&mut self) -> Result<Allocatable, KubeletError> {
        self.ask(ALLOCATABLE).await
    }

    async fn ask<Answer: Message + Default + 'static>(
        &mut self,
        method: &'static str,
    ) -> Result<Answer, KubeletError> {
        let late = || format!("no answer within {} s", TIME_LIMIT.as_secs());
        let answer = tokio::time::timeout(TIME_LIMIT, self.call(method)).await;
        answer
            .unwrap_or_else(|_| Err(late()))
            .map_err(|reason| KubeletError {
                socket: self.socket.clone(),
                reason,
            })
    }

    async fn call<Answer: Message + Default + 'static>(
        &mut self,
        method: &'static str,
    ) -> Result<Answer, String> {
        let mut client = match self.connected.take() {
            Some(client) => client,
            None => self.connect().await.map_err(|error| describe(&error))?,
        };
        client.ready().await.map_err(|error| describe(&error))?;
        let (path, codec) = (
            PathAndQuery::from_static(method),
            ProstCodec::<(), Answer>::default(),
        );
        let answer = client.unary(Request::new(()), path, codec).await;
        let answer = answer.map_err(|status| status.message().to_owned())?;
        self.connected = Some(client);
        Ok(answer.into_inner())
    }

    async fn connect(&self) -> Result<Grpc<Channel>, tonic::transport::Error> {
        let endpoint = Endpoint::from_shared(format!("unix://{}", self.socket.display()))?;
        Ok(Grpc::new(endpoint.connect().await?).max_decoding_message_size(LARGEST_ANSWER))
    }
}
