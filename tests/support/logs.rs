//! Reads an operator's log, and asks the health server whose address is in that log.

use operator_testkit::until;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

/// The lines at WARN and ERROR.
pub fn complaints(log: &str) -> Vec<String> {
    log.lines()
        .filter(|line| line.contains(" WARN ") || line.contains(" ERROR "))
        // The tests' operators have the same name and share a control plane, so each one may find
        // another test's Lease.
        .filter(|line| !line.contains("this operator is also running as"))
        .map(str::to_owned)
        .collect()
}

/// Waits for the first line that holds `text`.
pub async fn until_logged(log: impl Fn() -> String, text: &str) -> String {
    until(text, async || log().lines().find(|line| line.contains(text)).map(str::to_owned))
        .await
        .unwrap()
}

/// The status code and the body from the health server whose address the log names last.
pub async fn ask_health(log: &str, path: &str) -> Option<(u16, String)> {
    let (_, after) = log.rsplit_once("address=")?;
    let address = after.split_whitespace().next()?;
    let mut stream = TcpStream::connect(address).await.ok()?;
    let request = format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n");
    stream.write_all(request.as_bytes()).await.ok()?;

    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.ok()?;
    let (head, body) = reply.split_once("\r\n\r\n")?;
    let code = head.split(' ').nth(1)?.parse().ok()?;
    Some((code, body.into()))
}

/// Waits until `path` answers with `code` and a body that holds `text`, and returns the body.
pub async fn until_health(log: impl Fn() -> String, path: &str, code: u16, text: &str) -> String {
    let what = format!("{path} to say {code} {text}");
    let waited = until(&what, async || {
        let (answered, body) = ask_health(&log(), path).await?;
        (answered == code && body.contains(text)).then_some(body)
    });
    match waited.await {
        Ok(body) => body,
        Err(error) => panic!("{error}; it says {:?}", ask_health(&log(), path).await),
    }
}
