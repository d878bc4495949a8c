//! One list of webhooks for releases that overlap.
//!
//! An annotation names each release's webhooks, oldest release first. While there are several, each
//! counts up in every round, and one whose count stands still is taken out with its webhooks.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use operator_core::json::digest::DigestKey;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::Instant;

const SILENCE: Duration = Duration::from_secs(15);
/// After a longer gap between our own rounds, the others may have been just as unable to write.
const LONGEST_GAP: Duration = Duration::from_secs(10);
const MOST_RELEASES: usize = 8;
const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// The names of the webhooks that an earlier release has and this one has dropped. They let
/// requests pass.
pub(super) type Dropped = Arc<Mutex<HashSet<String>>>;

#[derive(Serialize, Deserialize)]
struct Release {
    id: String,
    webhooks: Vec<String>,
    count: u64,
    /// The exclusions in its `--namespace-selector`, which must not pass for a platform's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    exclusions: Vec<Value>,
}

#[derive(Default)]
pub(super) struct Releases {
    /// Each release's count, and when that was first seen.
    seen: HashMap<String, (u64, Instant)>,
    last_round: Option<Instant>,
}

fn name(entry: &Value) -> String {
    entry["name"].as_str().unwrap_or_default().into()
}

impl Releases {
    /// The list and the annotation to store, given those that are stored.
    pub(super) fn merge(
        &mut self,
        present: &Value,
        annotation: &str,
        ours: &[Value],
        dropped: &Dropped,
    ) -> (Value, String) {
        let mut all: Vec<Release> = serde_json::from_str(annotation).unwrap_or_default();
        let (id, before, now) = (id_of(ours), all.len(), Instant::now());
        let of_releases: Vec<_> = all.iter().flat_map(|it| it.exclusions.clone()).collect();
        if self.last_round.replace(now).is_some_and(|last| now - last > LONGEST_GAP) {
            self.seen.clear();
        }
        let since = |it: &Release| {
            self.seen.get(&it.id).filter(|(count, _)| *count == it.count).map_or(now, |(_, at)| *at)
        };
        self.seen = all.iter().map(|it| (it.id.clone(), (it.count, since(it)))).collect();
        all.retain(|it| it.id == id || now - self.seen[&it.id].1 < SILENCE);
        let is_settled = all.len() == before && all.iter().any(|it| it.id == id);
        if all.iter().all(|it| it.id != id) {
            all.drain(..all.len().saturating_sub(MOST_RELEASES));
            let mut exclusions: Vec<_> = ours.iter().flat_map(rules).collect();
            exclusions.retain(|rule| excludes(rule) && rule["key"] != NAME_LABEL);
            exclusions.dedup();
            all.push(Release {
                id: id.clone(),
                webhooks: ours.iter().map(name).collect(),
                count: 0,
                exclusions,
            });
        }
        let has_company = all.len() > 1;
        for own in all.iter_mut().filter(|it| it.id == id && has_company) {
            own.count = own.count.wrapping_add(1);
        }
        let earlier =
            all.iter().take_while(|it| it.id != id).flat_map(|it| it.webhooks.iter().cloned());
        // The API server may go on calling them for a moment after they are taken out.
        let mut dropped = dropped.lock();
        let room = 1024_usize.saturating_sub(dropped.len());
        dropped.extend(earlier.take(room));

        let mut list: Vec<Value> = Vec::new();
        for (release, wanted) in
            all.iter().rev().flat_map(|it| it.webhooks.iter().map(move |wanted| (it, wanted)))
        {
            let stored =
                present.as_array().into_iter().flatten().find(|entry| name(entry) == *wanted);
            let own = ours
                .iter()
                .find(|entry| name(entry) == *wanted && (release.id == id || stored.is_none()));
            let entry = own
                .map(|own| with_exclusions(own, stored, is_settled, &of_releases))
                .or(stored.cloned());
            list.extend(entry.filter(|_| list.iter().all(|known| name(known) != *wanted)));
        }
        (list.into(), json!(all).to_string())
    }
}

/// Certificates rotate within a release, so they are left out.
fn id_of(entries: &[Value]) -> String {
    let mut entries = entries.to_vec();
    entries.iter_mut().for_each(|entry| entry["clientConfig"]["caBundle"] = Value::Null);
    DigestKey::default().salted("").of(Some(&entries.into())).to_hex()
}

fn rules(entry: &Value) -> Vec<Value> {
    entry["namespaceSelector"]["matchExpressions"].as_array().cloned().unwrap_or_default()
}

fn excludes(rule: &Value) -> bool {
    rule["operator"] == "NotIn" || rule["operator"] == "DoesNotExist"
}

/// Keeps the exclusions that a platform has added, as AKS does. One by name may instead be an
/// earlier release's, so it goes once when the releases change.
fn with_exclusions(
    own: &Value,
    stored: Option<&Value>,
    is_settled: bool,
    of_releases: &[Value],
) -> Value {
    let (ours, stored) = (rules(own), stored.map(rules).unwrap_or_default());
    let is_a_platforms = |rule: &Value| {
        excludes(rule) && !of_releases.contains(rule) && (is_settled || rule["key"] != NAME_LABEL)
    };
    let is_kept = |rule: &Value| ours.contains(rule) || is_a_platforms(rule);
    let mut all: Vec<_> = stored.iter().filter(|rule| is_kept(rule)).collect();
    all.extend(ours.iter().filter(|rule| !stored.contains(rule)));
    let mut entry = own.clone();
    if !all.is_empty() {
        entry["namespaceSelector"]["matchExpressions"] = json!(all);
    }
    entry
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn two_releases_keep_one_list_until_one_falls_silent() {
        let entries = |names: [&str; 2], by: u8| names.map(|name| json!({"name": name, "by": by}));
        let mut releases = [
            (entries(["old", "both"], 0), Releases::default()),
            (entries(["both", "new"], 1), Releases::default()),
        ];
        let (mut stored, dropped) =
            ((Value::Null, String::new()), [Dropped::default(), Dropped::default()]);
        let mut round = |which: usize| {
            let (ours, releases) = &mut releases[which];
            stored = releases.merge(&stored.0, &stored.1, ours, &dropped[which]);
            stored.clone()
        };
        round(0);
        for which in [1, 0].repeat(5) {
            assert_eq!(
                round(which).0,
                json!([{"name": "both", "by": 1}, {"name": "new", "by": 1}, {"name": "old", "by": 0}])
            );
            tokio::time::advance(Duration::from_secs(3)).await;
        }
        assert!(dropped[1].lock().contains("old") && dropped[0].lock().is_empty());
        round(0);
        tokio::time::advance(SILENCE).await;
        for _ in 0..3 {
            assert_eq!(round(0).0.as_array().unwrap().len(), 3, "an outage is no silence");
            tokio::time::advance(SILENCE / 3).await;
        }
        let alone = round(0);
        assert_eq!((&alone.0, &alone), (&json!(entries(["old", "both"], 0)), &round(0)));
    }
}
