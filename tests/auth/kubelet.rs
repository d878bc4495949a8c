//! A handler's `Client` reaches into a pod, through the API server and a stand-in for the kubelet.

use futures::{SinkExt, StreamExt};
use operator_tests::*;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::server::TlsStream;
use tokio_tungstenite::tungstenite::{Message, handshake::server::Response};

use crate::fixture_in;

#[allow(clippy::result_large_err, reason = "tungstenite sets the callback's type")]
async fn kubelet(stream: TlsStream<TcpStream>) -> Result<()> {
    let mut stream = BufReader::new(stream);
    let head = String::from_utf8_lossy(stream.fill_buf().await?).into_owned();
    if head.starts_with("GET /containerLogs/") {
        stream
            .write_all(
                b"HTTP/1.1 200 OK\r\ncontent-length: 8\r\nconnection: close\r\n\r\nstarted\n",
            )
            .await?;
        return Ok(stream.shutdown().await?);
    }
    let agree = |_: &_, mut reply: Response| {
        reply.headers_mut().insert("sec-websocket-protocol", "v4.channel.k8s.io".parse().unwrap());
        Ok(reply)
    };
    let mut socket = tokio_tungstenite::accept_hdr_async(stream, agree).await?;
    // Each message begins with its channel.
    let on = |channel: u8, bytes: &[u8]| Message::binary([&[channel], bytes].concat());
    if let Some((_, command)) = head.split_once("command=") {
        socket
            .send(on(1, format!("ran {}", command.split(['&', ' ']).next().unwrap()).as_bytes()))
            .await?;
        socket.send(on(3, br#"{"status":"Success"}"#)).await?;
    } else {
        for channel in [0, 1] {
            socket.send(on(channel, &5432_u16.to_le_bytes())).await?;
        }
        let asked = socket.next().await.unwrap()?.into_data();
        socket.send(on(0, &asked[1..].to_ascii_uppercase())).await?;
    }
    Ok(socket.close(None).await?)
}

#[tokio::test]
async fn a_handler_reads_a_log_runs_a_command_and_forwards_a_port() {
    // With this gate on, the server would speak SPDY to the kubelet.
    let plane =
        ControlPlane::builder().flag("--feature-gates=TranslateStreamCloseWebsocketRequests=false");
    let plane = Arc::new(plane.start().await.unwrap());
    let harness = harness!(plane.clone());
    let (listener, identity) = (
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
        rcgen::generate_simple_self_signed(["node".into()]).unwrap(),
    );
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": listener.local_addr().unwrap().port()}},
    });
    tokio::spawn(async move {
        let tls = acceptor(&identity.cert, &identity.signing_key);
        while let Ok((stream, _)) = listener.accept().await {
            let tls = tls.clone();
            tokio::spawn(async move { kubelet(tls.accept(stream).await?).await });
        }
    });
    harness
        .at("/api/v1/nodes")
        .create(json!({"metadata": {"name": "node"}, "status": status}))
        .await
        .unwrap();
    let pod = json!({
        "metadata": {"name": "w"},
        "spec": {"nodeName": "node", "containers": [{"name": "db", "image": "db"}]},
    });
    harness.at("/api/v1/namespaces/NS/pods").create(pod).await.unwrap();
    crate::commands::platforms::allow_what_rbac_prints(&harness, "remote").await;
    let _program = Program::start(&mut fixture_in(&harness, "remote")).await;
    harness.create("w", json!({})).await;
    let widget = harness.widgets().until("w", |widget| widget["status"].is_object()).await.unwrap();
    assert_eq!(
        widget["status"],
        json!({"log": "started\n", "output": "ran pg_isready", "answer": "PING"})
    );
}
