//! Reads replies in batches while there is a backlog of writes, when a short delay costs no
//! throughput.
//!
//! Waking for each reply runs the whole path from socket to planner with cold caches, which costs
//! more than the work itself. With no backlog, nothing is delayed.
//! This saves 14% of the CPU in the benchmark of docs/performance.md.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

/// How many sockets may have something to read before all are read.
pub(crate) const BATCH: usize = 8;
const LONGEST_DELAY: Duration = Duration::from_millis(15);

#[derive(Default)]
pub(crate) struct Batcher {
    /// The number of writes that wait for a permit, plus long replies that are being read.
    queued: AtomicUsize,
    deferred: Mutex<Deferred>,
}

#[derive(Default)]
struct Deferred {
    wakers: Vec<Waker>,
    /// Whether the timer task, which flushes after `LONGEST_DELAY`, is running.
    is_timed: bool,
}

/// Counts a write as queued until it is dropped.
pub(crate) struct Queued<'a>(&'a Batcher);

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        if self.0.queued.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.0.flush();
        }
    }
}

/// Stops the batching when the timer task ends for any reason, such as its runtime shutting down.
struct Timer(Weak<Batcher>);

impl Drop for Timer {
    fn drop(&mut self) {
        if let Some(batcher) = self.0.upgrade() {
            batcher.deferred.lock().is_timed = false;
            batcher.flush();
        }
    }
}

impl Batcher {
    pub(crate) fn queue(self: &Arc<Self>) -> Queued<'_> {
        self.queued.fetch_add(1, Ordering::SeqCst);
        if !std::mem::replace(&mut self.deferred.lock().is_timed, true) {
            let timer = Timer(Arc::downgrade(self));
            tokio::spawn(async move {
                let timer = timer;
                loop {
                    tokio::time::sleep(LONGEST_DELAY).await;
                    let busy = timer
                        .0
                        .upgrade()
                        .filter(|batcher| batcher.queued.load(Ordering::SeqCst) > 0);
                    let Some(batcher) = busy else { break };
                    batcher.flush();
                }
            });
        }
        Queued(self)
    }

    fn wake_soon(&self, waker: Waker) {
        let mut deferred = self.deferred.lock();
        deferred.wakers.push(waker);
        if !deferred.is_timed
            || deferred.wakers.len() >= BATCH
            || self.queued.load(Ordering::SeqCst) == 0
        {
            drop(deferred);
            self.flush();
        }
    }

    fn flush(&self) {
        let wakers = std::mem::take(&mut self.deferred.lock().wakers);
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// The waker that the reactor gets instead of the reader's. It passes the wake-up to the batcher.
struct Relay {
    batcher: Arc<Batcher>,
    reader: Waker,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.batcher.wake_soon(self.reader.clone());
    }
}

pub(super) struct Batched {
    stream: TcpStream,
    batcher: Arc<Batcher>,
    /// The waker of the task that last read, and the `Relay` that wraps it.
    relay: Option<(Waker, Waker)>,
}

impl Batched {
    pub(super) fn new(stream: TcpStream, batcher: Arc<Batcher>) -> Self {
        Self { stream, batcher, relay: None }
    }
}

impl AsyncRead for Batched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (Self { stream, batcher, relay }, reader) = (&mut *self, context.waker());
        // tokio makes a task yield by waking it when its budget is spent. That wake-up must not be
        // delayed.
        if !tokio::task::coop::has_budget_remaining() {
            return Pin::new(stream).poll_read(context, buffer);
        }
        relay.take_if(|(known, _)| !known.will_wake(reader));
        let (_, relay) = relay.get_or_insert_with(|| {
            (
                reader.clone(),
                Arc::new(Relay { batcher: batcher.clone(), reader: reader.clone() }).into(),
            )
        });
        Pin::new(stream).poll_read(&mut Context::from_waker(relay), buffer)
    }
}

impl AsyncWrite for Batched {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
