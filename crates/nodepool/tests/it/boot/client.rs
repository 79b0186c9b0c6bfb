//! An HTTPS client that sends exactly what it is given.

use std::{io, net::SocketAddr, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::{ClientConfig, RootCertStore, pki_types::CertificateDer};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    tls: TlsConnector,
}

pub struct Answer {
    pub status: u16,
    pub head: String,
    pub body: Vec<u8>,
}

impl Client {
    pub fn new(address: SocketAddr, root: CertificateDer<'static>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(root).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap();
        let config = builder.with_root_certificates(roots).with_no_client_auth();
        Self {
            address,
            tls: Arc::new(config).into(),
        }
    }

    pub async fn connect(&self) -> io::Result<TlsStream<TcpStream>> {
        self.tls
            .connect(
                self.address.ip().into(),
                TcpStream::connect(self.address).await?,
            )
            .await
    }

    /// `headers` are whole lines.
    pub async fn get(&self, path: &str, headers: &str) -> io::Result<Answer> {
        let mut stream = self.connect().await?;
        stream
            .write_all(format!("GET {path} HTTP/1.1\r\nHost: ignition\r\n{headers}\r\n").as_bytes())
            .await?;
        let mut body = Vec::new();
        stream.read_to_end(&mut body).await?;
        let end = body
            .windows(4)
            .position(|four| four == b"\r\n\r\n")
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        let head = String::from_utf8(body.drain(..end + 4).collect()).unwrap();
        Ok(Answer {
            status: head[9..12].parse().unwrap(),
            head,
            body,
        })
    }

    pub async fn fetch(&self, bearer: &str, headers: &str) -> Answer {
        self.get("/ignition", &(authorization(bearer) + headers))
            .await
            .unwrap()
    }
}

pub fn authorization(bearer: &str) -> String {
    format!(
        "Authorization: Bearer {}\r\n",
        BASE64_STANDARD.encode(bearer)
    )
}
