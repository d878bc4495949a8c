//! The first SIGTERM or Ctrl-C stops the operator gracefully; a second ends it at once.

/// Installs the signal handlers when called, not when the future is first polled.
#[cfg(unix)]
pub(super) fn shutdown() -> impl Future<Output = ()> {
    use tokio::signal::unix::{SignalKind, signal};

    let signals = signal(SignalKind::terminate())
        .and_then(|terminate| Ok((terminate, signal(SignalKind::interrupt())?)));
    // SIGHUP stops a local run cleanly when its terminal closes. Under `nohup` it stays ignored.
    let has_terminal = std::io::IsTerminal::is_terminal(&std::io::stderr());
    let hang_up = if has_terminal { signal(SignalKind::hangup()).ok() } else { None };
    async {
        // Without our handlers, the signals' default action still ends the process.
        let Ok((mut terminate, mut interrupt)) = signals else {
            return std::future::pending().await;
        };
        let mut next =
            async move || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };
        match hang_up {
            Some(mut hang_up) => tokio::select! { () = next() => (), _ = hang_up.recv() => () },
            None => next().await,
        }
        tokio::spawn(async move {
            next().await;
            exit_now();
        });
    }
}

#[cfg(not(unix))]
pub(super) async fn shutdown() {
    if tokio::signal::ctrl_c().await.is_err() {
        return std::future::pending().await;
    }
    tokio::spawn(async { tokio::signal::ctrl_c().await.map(|()| exit_now()) });
}

fn exit_now() {
    tracing::warn!("a second signal; exiting without waiting");
    std::process::exit(130);
}
