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

const SOCKS_VERSION: u8 = 5;
const SOCKS_NO_LOGIN: u8 = 0;
const SOCKS_PASSWORD: u8 = 2;
const SOCKS_HOST_NAME: u8 = 3;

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
                let tls = tls.clone();
                let opened = opened.clone();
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
    let is_let_in = if client.read_u8().await? == SOCKS_VERSION {
        socks_handshake(&mut client, login).await?
    } else {
        connect_handshake(&mut client, login).await?
    };
    if is_let_in {
        opened.fetch_add(1, Ordering::SeqCst);
        let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
        tokio::io::copy_bidirectional(&mut client, &mut server).await?;
    }
    Ok(())
}

/// Answers a CONNECT request. Returns whether the client is let in.
async fn connect_handshake(
    client: &mut (impl AsyncRead + AsyncWrite + Unpin),
    login: Option<&str>,
) -> io::Result<bool> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(client.read_u8().await?.into());
    }
    let is_let_in = match login {
        Some(login) => head.contains(&format!("Basic {}\r\n", BASE64_STANDARD.encode(login))),
        None => true,
    };
    let status = if is_let_in { "200 OK" } else { "407 Proxy Authentication Required" };
    client.write_all(format!("HTTP/1.1 {status}\r\n\r\n").as_bytes()).await?;
    client.flush().await?;
    Ok(is_let_in)
}

/// Answers a SOCKS5 client, whose first byte has been read. Returns whether the client is let in.
async fn socks_handshake(
    client: &mut (impl AsyncRead + AsyncWrite + Unpin),
    login: Option<&str>,
) -> io::Result<bool> {
    let _offered_methods = read_with_length(client).await?;
    let method = if login.is_some() { SOCKS_PASSWORD } else { SOCKS_NO_LOGIN };
    client.write_all(&[SOCKS_VERSION, method]).await?;
    if let Some(login) = login {
        let login_version = client.read_u8().await?;
        let user = read_with_length(client).await?;
        let password = read_with_length(client).await?;
        let is_right = [user, password].join(&b':') == login.as_bytes();
        client.write_all(&[login_version, if is_right { 0 } else { 1 }]).await?;
        if !is_right {
            return Ok(false);
        }
    }

    // The destination is read and ignored.
    let [_version, _command, _reserved, address_type] = client.read_u32().await?.to_be_bytes();
    if address_type == SOCKS_HOST_NAME {
        let _host = read_with_length(client).await?;
    } else {
        let _ipv4_address = client.read_u32().await?;
    }
    let _port = client.read_u16().await?;
    // Success, from the address 0.0.0.0:0.
    client.write_all(&[SOCKS_VERSION, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    Ok(true)
}

/// Reads a byte that holds a length, and then that many bytes.
async fn read_with_length(client: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(bytes)
}
