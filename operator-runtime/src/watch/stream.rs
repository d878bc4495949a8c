//! One watch request, from its opening to its end. This is the *Watching* state of a [`Reflector`],
//! whose *position* is the `resourceVersion` from which the next request resumes.
//!
//! A dead connection looks like a resource in which nothing changes. So the server is asked to end
//! each request after about 20 s, and a request that stays silent past that time counts as dead.

use std::{ops::RangeInclusive, pin::pin, time::Duration};

use http_body_util::BodyExt;
use operator_core::{
    client::{OBJECT_LIMIT, ReplyBody, WatchOptions, garbled},
    failure::{Cause, Failure, Reply, Request, classify},
    json::raw::{Lines, WatchLine},
    resource::Version,
};
use tokio::time::{Instant, timeout_at};

use super::{
    Reflector,
    ingest::{Arrival, version_of},
    reflector::WatchEnd,
};
use crate::{cluster::View, health::WatchHealth, store::Seen};

/// The `timeoutSeconds` of a request. It varies, so that the watches do not all reopen together.
const TIMEOUT_SECONDS: RangeInclusive<u64> = 20..=25;
/// With up to this many namespaces, each watch has a connection to itself, so that a lost
/// connection interrupts only one watch.
const FEW_NAMESPACES: usize = 4;
/// How much earlier or later than `timeoutSeconds` a request may end, and still be on time.
const TOLERANCE: Duration = Duration::from_secs(5);
/// A watch that stays open this long counts as working, even with no events.
const WORKING_AFTER: Duration = Duration::from_secs(2);

impl Reflector<'_> {
    /// Makes one watch request from the reflector's position, and applies its events.
    ///
    /// A server can accept a watch and cut it at once. So the count of `failures` in a row is reset
    /// only when the watch has sent an event, or has stayed open for [`WORKING_AFTER`].
    pub(super) async fn watch(
        &mut self,
        health: &WatchHealth,
        failures: &mut u32,
    ) -> Result<WatchEnd, Failure> {
        let timeout_seconds = fastrand::u64(TIMEOUT_SECONDS);
        let mut body = self.open(timeout_seconds).await?;
        health.connected();
        let opened = Instant::now();
        let expected_end = opened + Duration::from_secs(timeout_seconds);
        let mut is_working = false;
        let mut has_sent_event = false;
        let mut lines = Lines::default();
        let mut lease_acquired = pin!(self.until_lease_is_acquired());
        loop {
            if !is_working && (has_sent_event || opened.elapsed() >= WORKING_AFTER) {
                is_working = true;
                *failures = 0;
                health.working();
            }
            // A working watch is dead if it is silent past its expected end. Before the watch
            // counts as working, the deadline only wakes this loop to mark it as working.
            let deadline = if is_working {
                expected_end.max(Instant::now()) + TOLERANCE
            } else {
                opened + WORKING_AFTER
            };
            let read = tokio::select! {
                biased;
                () = &mut lease_acquired => return Ok(WatchEnd::LeaseAcquired),
                read = timeout_at(deadline, body.frame()) => read,
            };
            let frame = match read {
                Ok(Some(Ok(frame))) => frame,
                // The server has ended a working watch, and not in the middle of an event.
                Ok(None) if is_working && lines.pending() == 0 => break,
                Ok(None | Some(Err(_))) => {
                    return Err(Failure::new(Cause::Unavailable, "the watch was cut"));
                }
                // The watch has stayed open for long enough, so the top of the loop marks it as
                // working.
                Err(_elapsed) if !is_working => continue,
                Err(_elapsed) => {
                    self.cluster.api.reset_connections();
                    return Err(Failure::new(Cause::Unavailable, "the connection went silent"));
                }
            };
            let Ok(chunk) = frame.into_data() else { continue };
            for line in lines.split(&chunk) {
                self.on_line(&line).await?;
                has_sent_event = true;
            }
            if lines.pending() > OBJECT_LIMIT {
                // Resuming would meet the same event again. `OutOfHistory` makes the reflector list
                // instead, as after a 410.
                return Err(Failure::new(Cause::OutOfHistory, "an event is too large to read"));
            }
        }
        if Instant::now() + TOLERANCE < expected_end {
            Ok(WatchEnd::Early)
        } else if has_sent_event {
            Ok(WatchEnd::OnTime)
        } else {
            Ok(WatchEnd::Silent)
        }
    }

    /// Sends the request, and returns the body from which the events are read.
    async fn open(&self, timeout_seconds: u64) -> Result<ReplyBody, Failure> {
        let parameters = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", &timeout_seconds.to_string()),
            ("resourceVersion", self.position.as_deref().unwrap_or_default()),
        ];
        let selection = &self.resource.selection;
        let url = selection.url(&self.collection(), &parameters);
        let _permit = self.shared.watch_requests.acquire().await;
        let shares_connection = self.namespace.is_some()
            && self.cluster.namespaces().len().is_some_and(|count| count > FEW_NAMESPACES);
        let options = WatchOptions { metadata_only: selection.metadata_only, shares_connection };
        self.cluster.api.stream(&url, options).await
    }

    /// Ends when this replica has acquired a Lease after the last list was requested. It never ends
    /// if there is no election, or if a new Lease does not call for a list of this resource.
    fn until_lease_is_acquired(&self) -> impl Future<Output = ()> + use<> {
        let ownership = &self.cluster.ownership;
        let has_election = ownership.mode.is_some();
        let must_list_again = has_election && self.resource.relists_on_takeover();
        let mut acquisitions = ownership.acquisitions();
        let last_list = self.last_list;
        async move {
            if must_list_again {
                let acquisition = acquisitions
                    .wait_for(|acquired| last_list.is_none_or(|list| *acquired > list.asked));
                if acquisition.await.is_ok() {
                    return;
                }
            }
            std::future::pending().await
        }
    }

    /// Applies one line of the body, which is one event, and moves the position past that event.
    async fn on_line(&mut self, line: &[u8]) -> Result<(), Failure> {
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        let WatchLine { kind, object } = WatchLine::parse(line).ok_or_else(garbled)?;
        let is_for_references = self.resource.view == View::References;
        match &*kind {
            "ADDED" | "MODIFIED" if is_for_references => {
                self.tell_readers(&object, Seen::Written(version_of(&object)));
            }
            "DELETED" if is_for_references => {
                self.tell_readers(&object, Seen::Deleted(version_of(&object)));
            }
            "ADDED" | "MODIFIED" => {
                self.on_present(&object, Arrival::Watched).await;
            }
            "DELETED" => self.on_deleted(&object).await?,
            "BOOKMARK" => {}
            // An `ERROR` event holds a `Status`, such as 410 Gone.
            _ => {
                let failure = classify(&Request::new(), &Reply::new(200, line));
                return Err(failure.unwrap_or_else(garbled));
            }
        }
        self.advance(&object.meta("resourceVersion"));
        if kind == "BOOKMARK" {
            self.resource.store.drop_filtered_out();
            self.forget_early_wakes();
        }
        Ok(())
    }

    /// Moves the position to `version`, unless the server sent no version.
    pub(super) fn advance(&mut self, version: &str) {
        if !version.is_empty() {
            version.clone_into(self.position.get_or_insert_default());
            self.resource.store.advance(self.namespace.as_deref(), Version::parse(version));
        }
    }
}
