//! The fault proxy's way back: brings the body of the API server's reply to the client, and applies
//! the test's faults to the body on the way. `forward.rs` makes a [`Relay`] for each reply.
//!
//! The body is passed on in *pieces*. A piece of a watch is one line, which is one event. Any other
//! reply is a single piece. The faults are looked up again for each piece, so a fault also reaches
//! a watch that was opened before the fault was injected.

use std::{io, sync::Arc};

use bytes::{Bytes, BytesMut};
use futures::stream;
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use kube::client::Body;
use tokio::sync::watch;

use crate::{
    Fault, Proxied,
    fault::{self, Action, Faults},
};

/// The body that the client gets. An error in it closes the connection.
pub(super) type ReplyBody = UnsyncBoxBody<Bytes, io::Error>;

/// One reply on its way back.
pub(super) struct Relay {
    request: Proxied,
    /// The body as the server sends it.
    body: Body,
    /// What has been read from `body`, and is not a whole piece yet.
    buffer: BytesMut,
    faults: watch::Receiver<Faults>,
    /// A `cut` has shortened the last piece, so the connection is to be reset next.
    is_cut: bool,
}

impl Relay {
    pub(super) fn new(request: Proxied, body: Body, faults: watch::Receiver<Faults>) -> Self {
        Self { request, body, buffer: BytesMut::new(), faults, is_cut: false }
    }

    /// A body that has one frame for each piece.
    pub(super) fn into_body(self) -> ReplyBody {
        let frames = stream::unfold(self, async |mut relay| match relay.next_for_client().await {
            Ok(Some(piece)) => Some((Ok(Frame::data(piece)), relay)),
            Ok(None) => None,
            Err(error) => Some((Err(error), relay)),
        });
        StreamBody::new(frames).boxed_unsync()
    }

    /// The next piece, as the faults leave it. `None` at the end of the reply.
    async fn next_for_client(&mut self) -> io::Result<Option<Bytes>> {
        if self.is_cut {
            // Yield, so that the earlier bytes are flushed before the reset.
            tokio::task::yield_now().await;
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        let Some(mut piece) = self.next_from_server().await? else { return Ok(None) };
        let fault = fault::claim(&self.faults.borrow(), &self.request, Action::changes_the_reply);
        let Some(fault) = fault else { return Ok(Some(piece)) };
        match &fault.action {
            Action::Cut { after_bytes } => {
                self.is_cut = true;
                piece.truncate(*after_bytes);
            }
            Action::Rewrite(change) => piece = change(&piece).into(),
            Action::Delay(by) => tokio::time::sleep(*by).await,
            Action::Stall => until_lifted(&fault, self.faults.clone()).await,
            // These actions belong to earlier stages.
            Action::Latency(_) | Action::Refuse | Action::Reply { .. } => {}
        }
        Ok(Some(piece))
    }

    /// Reads the next piece from the server. `None` at the end of the reply. A `refuse` that is
    /// injected meanwhile resets the connection, even if the server sends nothing.
    async fn next_from_server(&mut self) -> io::Result<Option<Bytes>> {
        loop {
            if self.is_newly_refused() {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            if self.request.is_watch()
                && let Some(end) = self.buffer.iter().position(|byte| *byte == b'\n')
            {
                return Ok(Some(self.buffer.split_to(end + 1).freeze()));
            }
            tokio::select! {
                frame = self.body.frame() => {
                    let Some(frame) = frame else { return Ok(self.take_rest()) };
                    // A frame with no data has trailers, which are not passed on.
                    if let Ok(data) = frame.map_err(io::Error::other)?.into_data() {
                        self.buffer.extend_from_slice(&data);
                    }
                }
                // The faults have changed, so go round the loop to `is_newly_refused`. `changed`
                // has marked the change as seen, so mark it as unseen again.
                Ok(()) = self.faults.changed() => self.faults.mark_changed(),
            }
        }
    }

    /// Whether the faults have changed since the last call, and now refuse this request.
    fn is_newly_refused(&mut self) -> bool {
        // An error means that the proxy is gone, so no fault can be injected any more.
        if !matches!(self.faults.has_changed(), Ok(true)) {
            return false;
        }
        let faults = self.faults.borrow_and_update();
        fault::claim(&faults, &self.request, Action::ends_open_replies).is_some()
    }

    /// The last piece, once the server has ended its reply.
    fn take_rest(&mut self) -> Option<Bytes> {
        if self.buffer.is_empty() { None } else { Some(self.buffer.split().freeze()) }
    }
}

/// Waits until `fault` is no longer among `faults`, or the proxy is gone.
async fn until_lifted(fault: &Arc<Fault>, mut faults: watch::Receiver<Faults>) {
    let _ = faults.wait_for(|faults| !faults.iter().any(|other| Arc::ptr_eq(other, fault))).await;
}
