//! One watch request. The server is asked to end it soon, so that silence past that time means a
//! dead connection.

use std::time::Duration;

use http_body_util::BodyExt;
use operator_core::{
    client::{OBJECT_LIMIT, garbled},
    failure::{Cause, Failure, Reply, Request, classify},
    json::raw::{Lines, WatchLine},
    resource::Version,
};
use tokio::time::{Instant, timeout_at};

use super::Reflector;
use crate::{cluster::View, health::WatchHealth, store::Seen};

const SECONDS: std::ops::RangeInclusive<u64> = 20..=25;
/// Up to this many, each watch has a connection to itself, so that the loss of one costs only that
/// watch.
const FEW_NAMESPACES: usize = 4;
const SLACK: Duration = Duration::from_secs(5);
/// A watch that stays open this long counts as working, even with no events.
const PROOF: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ended {
    OnTime,
    /// On time, but without even a bookmark.
    Silent,
    Early,
    /// We ended it, since a newly acquired Lease needs a fresh list.
    Outdated,
}

impl Reflector<'_> {
    pub(super) async fn stream(
        &mut self,
        health: &WatchHealth,
        failures: &mut u32,
    ) -> Result<Ended, Failure> {
        let seconds = fastrand::u64(SECONDS);
        let position = self.position.as_deref().unwrap_or_default();
        let parameters = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", &seconds.to_string()),
            ("resourceVersion", position),
        ];
        let (collection, permit) = (self.collection(), self.shared.watches.acquire().await);
        let selection = &self.resource.selection;
        let one_of_many =
            self.namespace.is_some() && self.cluster.namespaces().len() > Some(FEW_NAMESPACES);
        let url = selection.url(&collection, &parameters);
        let mut body = self.cluster.api.stream(&url, selection.metadata_only, one_of_many).await?;
        drop(permit);
        health.connected();
        let opened = Instant::now();
        let due = opened + Duration::from_secs(seconds);
        let (mut proven, mut spoke) = (false, false);
        let mut lines = Lines::default();
        let (mut acquisitions, asked) = (self.cluster.ownership.acquisitions(), self.asked);
        let relists = self.resource.relists_on_takeover() && self.cluster.ownership.mode.is_some();
        let mut outdated = std::pin::pin!(async move {
            if !relists || acquisitions.wait_for(|acquired| Some(*acquired) > asked).await.is_err()
            {
                std::future::pending().await
            }
        });
        loop {
            if !proven && (spoke || opened.elapsed() >= PROOF) {
                proven = true;
                *failures = 0;
                health.working();
            }
            let deadline = if proven { due.max(Instant::now()) + SLACK } else { opened + PROOF };
            let frame = tokio::select! {
                biased;
                () = &mut outdated => return Ok(Ended::Outdated),
                frame = timeout_at(deadline, body.frame()) => frame,
            };
            let chunk = match frame {
                Ok(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
                Ok(None) if lines.pending() == 0 && proven => break,
                Ok(_) => return Err(Failure::new(Cause::Unavailable, "the watch was cut")),
                Err(_) if !proven => continue,
                Err(_) => {
                    self.cluster.api.reset_connections();
                    return Err(Failure::new(Cause::Unavailable, "the connection went silent"));
                }
            };
            for line in lines.split(&chunk) {
                self.line(&line).await?;
                spoke = true;
            }
            if lines.pending() > OBJECT_LIMIT {
                return Err(Failure::new(Cause::OutOfHistory, "an event is too large to read"));
            }
        }
        Ok(match (Instant::now() + SLACK < due, spoke) {
            (true, _) => Ended::Early,
            (false, true) => Ended::OnTime,
            (false, false) => Ended::Silent,
        })
    }

    async fn line(&mut self, line: &[u8]) -> Result<(), Failure> {
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        let WatchLine { kind, object } = WatchLine::parse(line).ok_or_else(garbled)?;
        let is_for_references = self.resource.view == View::References;
        match &*kind {
            "ADDED" | "MODIFIED" if is_for_references => {
                drop(self.on_referenced(&object, Seen::Written))
            }
            "DELETED" if is_for_references => drop(self.on_referenced(&object, Seen::Deleted)),
            "ADDED" | "MODIFIED" => drop(self.on_applied(&object, None, None).await),
            "DELETED" => self.on_deleted(&object).await?,
            "BOOKMARK" => {}
            _ => {
                return Err(
                    classify(&Request::new(), &Reply::new(200, line)).unwrap_or_else(garbled)
                );
            }
        }
        self.advance(&object.meta("resourceVersion"));
        if kind == "BOOKMARK" {
            self.resource.store.drop_filtered_out();
        }
        Ok(())
    }

    pub(super) fn advance(&mut self, version: &str) {
        if !version.is_empty() {
            version.clone_into(self.position.get_or_insert_default());
            self.resource.store.advance(self.namespace.as_deref(), Version::parse(version));
        }
    }
}
