//! Saves CPU under load by reading several replies of the API server together.
//!
//! If a thread wakes for each reply, it runs all the code that handles a reply with cold CPU
//! caches, and the waking costs more than the work itself. So replies are left unread for a moment
//! while there is a *backlog*: while writes wait for their turn in `api.rs`, or a long reply is
//! arriving. A short delay then costs no throughput. With no backlog, nothing is delayed.
//!
//! A [`Batched`] socket hands tokio a waker that reports to the session's [`Batcher`]. During a
//! backlog the batcher collects those wake-ups. It passes them on when it has [`BATCH`] of them,
//! when its timer ticks, or when the backlog ends.
//!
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

/// The size of a batch: once this many sockets have something to read, all of them are read.
pub(crate) const BATCH: usize = 8;
/// The period of the timer, and so the longest that a reply waits to be read.
const LONGEST_DELAY: Duration = Duration::from_millis(15);

/// Defers the wake-ups of one session's sockets.
#[derive(Default)]
pub(crate) struct Batcher {
    /// The number of writes that wait for a permit, plus long replies that are being read.
    backlog: AtomicUsize,
    deferred: Mutex<Deferred>,
}

/// The wake-ups that have been collected and not yet passed on.
#[derive(Default)]
struct Deferred {
    /// The tasks whose sockets have something to read.
    wakers: Vec<Waker>,
    /// The [`Timer`] task is running. Without that task no wake-up is deferred, since a batch that
    /// never fills would wait for ever.
    has_timer: bool,
}

/// Counts a write or a long reply as part of the backlog, until this guard is dropped.
pub(crate) struct InBacklog<'a> {
    batcher: &'a Batcher,
}

impl Drop for InBacklog<'_> {
    fn drop(&mut self) {
        let was_last = self.batcher.backlog.fetch_sub(1, Ordering::SeqCst) == 1;
        if was_last {
            self.batcher.flush();
        }
    }
}

/// The task that passes on the deferred wake-ups at intervals, while there is a backlog.
struct Timer {
    batcher: Weak<Batcher>,
}

impl Timer {
    async fn run(self) {
        loop {
            tokio::time::sleep(LONGEST_DELAY).await;
            match self.batcher.upgrade() {
                Some(batcher) if batcher.has_backlog() => batcher.flush(),
                _ => return,
            }
        }
    }
}

/// Stops the batching when the timer task ends for any reason, such as its runtime shutting down.
impl Drop for Timer {
    fn drop(&mut self) {
        if let Some(batcher) = self.batcher.upgrade() {
            batcher.deferred.lock().has_timer = false;
            batcher.flush();
        }
    }
}

impl Batcher {
    /// Adds the caller to the backlog, so that replies are read in batches until the returned guard
    /// is dropped.
    pub(crate) fn join_backlog(self: &Arc<Self>) -> InBacklog<'_> {
        self.backlog.fetch_add(1, Ordering::SeqCst);
        let had_timer = std::mem::replace(&mut self.deferred.lock().has_timer, true);
        if !had_timer {
            tokio::spawn(Timer { batcher: Arc::downgrade(self) }.run());
        }
        InBacklog { batcher: self }
    }

    fn has_backlog(&self) -> bool {
        self.backlog.load(Ordering::SeqCst) > 0
    }

    /// Wakes a reader now, or with the next batch.
    fn wake_soon(&self, reader: Waker) {
        let can_wait = {
            let mut deferred = self.deferred.lock();
            deferred.wakers.push(reader);
            deferred.has_timer && deferred.wakers.len() < BATCH && self.has_backlog()
        };
        if !can_wait {
            self.flush();
        }
    }

    /// Wakes all deferred readers.
    fn flush(&self) {
        let wakers = std::mem::take(&mut self.deferred.lock().wakers);
        for waker in wakers {
            waker.wake();
        }
    }
}

/// The waker that tokio gets instead of the reader's. It passes the wake-up to the batcher.
struct Relay {
    batcher: Arc<Batcher>,
    reader: Waker,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.batcher.wake_soon(self.reader.clone());
    }
}

/// A socket whose reader is woken through a [`Batcher`]. Writes are never delayed.
pub(super) struct Batched {
    stream: TcpStream,
    batcher: Arc<Batcher>,
    /// The relay is reused while the same task reads, so that a read does not allocate.
    last_reader: Option<LastReader>,
}

/// The task that last read from a socket.
struct LastReader {
    /// The task's own waker.
    waker: Waker,
    /// The [`Relay`] that wraps `waker`.
    relay: Waker,
}

impl LastReader {
    fn new(waker: &Waker, batcher: &Arc<Batcher>) -> Self {
        let relay = Relay { batcher: batcher.clone(), reader: waker.clone() };
        Self { waker: waker.clone(), relay: Arc::new(relay).into() }
    }
}

impl Batched {
    pub(super) fn new(stream: TcpStream, batcher: Arc<Batcher>) -> Self {
        Self { stream, batcher, last_reader: None }
    }
}

impl AsyncRead for Batched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, batcher, last_reader } = &mut *self;
        // When a task has run for long, tokio pauses it: the read returns `Pending` and wakes the
        // task at once. That wake-up is not about a reply and must not be delayed, so tokio gets
        // the task's own waker.
        if !tokio::task::coop::has_budget_remaining() {
            return Pin::new(stream).poll_read(context, buffer);
        }
        // If another task reads the socket now, the relay of the last reader would wake the wrong
        // task.
        if last_reader.as_ref().is_some_and(|last| !last.waker.will_wake(context.waker())) {
            *last_reader = None;
        }
        let reader = last_reader.get_or_insert_with(|| LastReader::new(context.waker(), batcher));
        Pin::new(stream).poll_read(&mut Context::from_waker(&reader.relay), buffer)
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
