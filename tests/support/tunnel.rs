//! A forward proxy that speaks HTTP's CONNECT and SOCKS5. Whatever is asked for, it leads to one
//! loopback port.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use base64::{Engine, prelude::BASE64_STANDARD};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsAcceptor;

pub struct Tunnel {
    pub address: SocketAddr,
    opened: Arc<AtomicUsize>,
}

/// Serves TLS with this certificate.
pub fn acceptor(certificate: &rcgen::Certificate, key: &rcgen::KeyPair) -> TlsAcceptor {
    let key = rustls::pki_types::PrivateKeyDer::Pkcs8(key.serialize_der().into());
    #[allow(deprecated, reason = "ring is the only provider in this build")]
    let config = rustls::ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der().clone()], key);
    Arc::new(config.unwrap()).into()
}

impl Tunnel {
    /// `login` is `user:password`.
    pub async fn start(port: u16, login: Option<&'static str>, tls: Option<TlsAcceptor>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let tunnel = Self { address: listener.local_addr().unwrap(), opened: Arc::default() };
        let opened = tunnel.opened.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (tls, opened) = (tls.clone(), opened.clone());
                tokio::spawn(async move {
                    match tls {
                        Some(tls) => serve(tls.accept(stream).await?, port, login, &opened).await,
                        None => serve(stream, port, login, &opened).await,
                    }
                });
            }
        });
        tunnel
    }

    /// How many connections it has passed on.
    pub fn opened(&self) -> usize {
        self.opened.load(Ordering::SeqCst)
    }
}

async fn serve(
    mut client: impl AsyncRead + AsyncWrite + Unpin,
    port: u16,
    login: Option<&str>,
    opened: &AtomicUsize,
) -> io::Result<()> {
    let is_socks = client.read_u8().await? == 5;
    if if is_socks { socks(&mut client, login).await? } else { connect(&mut client, login).await? }
    {
        opened.fetch_add(1, Ordering::SeqCst);
        tokio::io::copy_bidirectional(
            &mut client,
            &mut TcpStream::connect(("127.0.0.1", port)).await?,
        )
        .await?;
    }
    Ok(())
}

async fn connect(
    client: &mut (impl AsyncRead + AsyncWrite + Unpin),
    login: Option<&str>,
) -> io::Result<bool> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(client.read_u8().await?.into());
    }
    let is_let_in = login
        .is_none_or(|login| head.contains(&format!("Basic {}\r\n", BASE64_STANDARD.encode(login))));
    let status = if is_let_in { "200 OK" } else { "407 Proxy Authentication Required" };
    client.write_all(format!("HTTP/1.1 {status}\r\n\r\n").as_bytes()).await?;
    client.flush().await.map(|()| is_let_in)
}

async fn counted(client: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn socks(
    client: &mut (impl AsyncRead + AsyncWrite + Unpin),
    login: Option<&str>,
) -> io::Result<bool> {
    counted(client).await?;
    client.write_all(&[5, if login.is_some() { 2 } else { 0 }]).await?;
    if let Some(login) = login {
        client.read_u8().await?;
        let is_right =
            [counted(client).await?, counted(client).await?].join(&b':') == login.as_bytes();
        client.write_all(&[1, (!is_right).into()]).await?;
        if !is_right {
            return Ok(false);
        }
    }
    let is_by_name = client.read_u32().await? & 0xff == 3;
    if is_by_name {
        counted(client).await.map(drop)?
    } else {
        client.read_u32().await.map(drop)?
    }
    client.read_u16().await?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await.map(|()| true)
}
