//! Each test has a thread and a runtime of its own, so a buffer for each thread is a log for each
//! test.

use std::{cell::RefCell, io, sync::Once};

thread_local!(static LOG: RefCell<String> = const { RefCell::new(String::new()) });

struct Writer;

impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.push_str(&String::from_utf8_lossy(bytes)));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn capture() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        tracing_subscriber::fmt()
            .with_env_filter("info,kube_client=off")
            .with_ansi(false)
            .with_writer(|| Writer)
            .init()
    });
    LOG.take();
}

pub fn text() -> String {
    LOG.with_borrow(Clone::clone)
}

pub fn show_if_failed(log: &str) {
    if std::thread::panicking() {
        let lines: Vec<_> = log.lines().collect();
        println!(
            "The operator's log ends:\n{}",
            lines[lines.len().saturating_sub(40)..].join("\n")
        );
    }
}

pub fn complaints(log: &str) -> Vec<String> {
    log.lines()
        .filter(|line| line.contains(" WARN ") || line.contains(" ERROR "))
        // The tests' operators have one name, and share a control plane.
        .filter(|line| !line.contains("this operator is also running as"))
        .map(str::to_owned)
        .collect()
}

/// Asks the health server whose address the log names last.
pub async fn ask_health(log: &str, path: &str) -> Option<(u16, String)> {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let address = log.rsplit_once("address=")?.1.split_whitespace().next()?;
    let mut stream = tokio::net::TcpStream::connect(address).await.ok()?;
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes()).await.ok()?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.ok()?;
    Some((reply.split(' ').nth(1)?.parse().ok()?, reply.split_once("\r\n\r\n")?.1.into()))
}

/// Waits until `path` answers with `code` and a body that holds `text`.
pub async fn until_health(log: impl Fn() -> String, path: &str, code: u16, text: &str) -> String {
    let matching = async || {
        ask_health(&log(), path).await.filter(|reply| reply.0 == code && reply.1.contains(text))
    };
    match operator_testkit::until(&format!("{path} to say {code} {text}"), matching).await {
        Ok((_, body)) => body,
        Err(error) => panic!("{error}; it says {:?}", ask_health(&log(), path).await),
    }
}
