//! Turns signals into the operator's shutdown.
//!
//! The first SIGTERM or Ctrl-C stops the operator gracefully, which lets running handlers finish. A
//! second signal ends the process at once.

#[cfg(unix)]
pub(super) use self::unix::shutdown;
use super::exit_code::INTERRUPTED;

#[cfg(unix)]
mod unix {
    use std::io::{self, IsTerminal};

    use tokio::signal::unix::{Signal, SignalKind, signal};

    /// SIGTERM and SIGINT, which have the same meaning.
    struct StopSignals {
        terminate: Signal,
        interrupt: Signal,
    }

    impl StopSignals {
        fn install() -> io::Result<Self> {
            let terminate = signal(SignalKind::terminate())?;
            let interrupt = signal(SignalKind::interrupt())?;
            Ok(Self { terminate, interrupt })
        }

        async fn next(&mut self) {
            tokio::select! {
                _ = self.terminate.recv() => {}
                _ = self.interrupt.recv() => {}
            }
        }
    }

    /// Returns a future that completes at the first signal. The signal handlers are installed by
    /// this call, and not when that future is first polled, so an early signal is not missed.
    pub(crate) fn shutdown() -> impl Future<Output = ()> {
        let signals = StopSignals::install();
        // SIGHUP stops a local run cleanly when its terminal closes. Under `nohup` there is no
        // terminal, and SIGHUP stays ignored.
        let hang_up =
            if io::stderr().is_terminal() { signal(SignalKind::hangup()).ok() } else { None };
        async move {
            // If the signal handlers could not be installed, this future never completes. A
            // signal's default action then ends the process.
            let Ok(mut signals) = signals else {
                return std::future::pending().await;
            };
            match hang_up {
                Some(mut hang_up) => tokio::select! {
                    () = signals.next() => {}
                    _ = hang_up.recv() => {}
                },
                None => signals.next().await,
            }
            tokio::spawn(async move {
                signals.next().await;
                super::exit_now();
            });
        }
    }
}

/// Completes at the first Ctrl-C.
#[cfg(not(unix))]
pub(super) async fn shutdown() {
    // If the signal handler could not be installed, this future never completes. Ctrl-C's default
    // action then ends the process.
    if tokio::signal::ctrl_c().await.is_err() {
        return std::future::pending().await;
    }
    tokio::spawn(async {
        if tokio::signal::ctrl_c().await.is_ok() {
            exit_now();
        }
    });
}

fn exit_now() {
    tracing::warn!("a second signal; exiting without waiting");
    std::process::exit(INTERRUPTED.into());
}
