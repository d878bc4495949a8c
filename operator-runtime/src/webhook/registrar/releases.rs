//! Lets several releases of an operator share one webhook configuration.
//!
//! During a rolling update, the old and the new replicas both reconcile the same configuration. If
//! each wrote only its own webhooks, they would undo each other's write in every *round*, which is
//! a replica's turn at reconciling, every few seconds. So each replica writes the webhooks of all
//! releases that are running. A *release* here is all replicas that want the same webhooks.
//!
//! The annotation `OPERATOR/releases` lists the releases, with the oldest first:
//!
//! 1. A release that is not in the list adds itself at the end.
//! 2. While the list has several releases, each raises its own `count` in every round, to show that
//!    it is still running.
//! 3. A release whose `count` has not changed for 15 s has stopped. The others remove it from the
//!    list, along with the webhooks that only it had.
//! 4. A release that is alone stops counting, so nothing more is written.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;
use operator_core::json::digest::DigestKey;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::commands::manifests::admission::NAMESPACE_NAME_LABEL;

/// A release has stopped if its count stays the same for this long.
const STOPPED_AFTER: Duration = Duration::from_secs(15);
/// If this replica's own rounds are further apart than this, the API server was probably out of
/// reach. The other releases could not write either, so the wait for their counts starts again.
const LONGEST_GAP: Duration = Duration::from_secs(10);
/// When a release adds itself to the list, it keeps at most this many others.
const MAX_OTHER_RELEASES: usize = 8;
/// The most names that [`DroppedWebhooks`] remembers.
const MAX_DROPPED_WEBHOOKS: usize = 1024;

/// The names of the webhooks that an earlier release has registered.
///
/// The Service leads to the replicas of all releases. So a new replica also gets requests for a
/// webhook that its release has dropped, and it allows them. A name is never forgotten, because the
/// API server may still call a webhook for a moment after its removal.
#[derive(Default)]
pub(in crate::webhook) struct DroppedWebhooks(Mutex<HashSet<String>>);

impl DroppedWebhooks {
    pub(in crate::webhook) fn contains(&self, name: &str) -> bool {
        self.0.lock().contains(name)
    }

    /// Adds the webhooks of `earlier` releases. That includes webhooks which our own release still
    /// has. Such a name does no harm, because the server consults this set only for a path that it
    /// does not serve.
    fn add(&self, earlier: &[Release]) {
        let mut names = self.0.lock();
        let room = MAX_DROPPED_WEBHOOKS.saturating_sub(names.len());
        names.extend(earlier.iter().flat_map(|release| &release.webhooks).take(room).cloned());
    }
}

/// The two parts of a webhook configuration that the releases share.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct WebhookList {
    pub(super) webhooks: Vec<Value>,
    /// The text of the annotation `OPERATOR/releases`. It is empty if there is no such annotation.
    pub(super) annotation: String,
}

/// One entry of the annotation. Other releases read it, so the names of the fields must not change.
#[derive(Serialize, Deserialize)]
struct Release {
    /// A digest of the release's webhooks; see [`release_id`].
    id: String,
    /// The names of the release's webhooks.
    webhooks: Vec<String>,
    /// Rises in each round while releases overlap, to show that this release still runs.
    count: u64,
    /// The *exclusions* in the release's `--namespace-selector`: its `NotIn` and `DoesNotExist`
    /// requirements. They are listed so that another release does not take them for a platform's
    /// exclusions; see [`PlatformExclusions`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    exclusions: Vec<LabelSelectorRequirement>,
}

impl Release {
    fn new(id: String, webhooks: &[Value]) -> Self {
        let mut exclusions: Vec<_> = webhooks.iter().flat_map(namespace_requirements).collect();
        exclusions.retain(|requirement| is_exclusion(requirement) && !is_by_name(requirement));
        exclusions.dedup();
        let names = webhooks.iter().filter_map(name_of).map(String::from).collect();
        Self { id, webhooks: names, count: 0, exclusions }
    }
}

/// What one replica has observed of the releases in one configuration.
#[derive(Default)]
pub(super) struct Releases {
    /// The last count that was seen of each release, by the release's ID.
    observed: HashMap<String, ObservedCount>,
    last_round: Option<Instant>,
}

/// A release's count, and when we first saw that value. Only our own clock is used, so the clocks
/// of the replicas need not agree.
struct ObservedCount {
    count: u64,
    since: Instant,
}

impl Releases {
    /// Returns what to store in this round. `own_webhooks` are the webhooks of this replica's
    /// release.
    pub(super) fn merge(
        &mut self,
        stored: &WebhookList,
        own_webhooks: &[Value],
        dropped: &DroppedWebhooks,
    ) -> WebhookList {
        let own_id = release_id(own_webhooks);
        let mut releases = parse_annotation(&stored.annotation);
        let listed_before = releases.len();
        let exclusions_of_releases =
            releases.iter().flat_map(|release| release.exclusions.clone()).collect();

        self.remove_stopped(&mut releases, &own_id);
        let is_listed = releases.iter().any(|release| release.id == own_id);
        let releases_changed = !is_listed || releases.len() != listed_before;
        if !is_listed {
            // Make room by forgetting the oldest releases.
            let too_many = releases.len().saturating_sub(MAX_OTHER_RELEASES);
            releases.drain(..too_many);
            releases.push(Release::new(own_id.clone(), own_webhooks));
        }
        if releases.len() > 1 {
            for own in releases.iter_mut().filter(|release| release.id == own_id) {
                own.count = own.count.wrapping_add(1);
            }
        }
        // A newer release allows requests for an older release's webhooks, but not the reverse: an
        // old replica must not allow a request that a new webhook is there to check.
        let earlier = releases.iter().take_while(|release| release.id != own_id).count();
        dropped.add(&releases[..earlier]);

        let platform = PlatformExclusions { exclusions_of_releases, releases_changed };
        WebhookList {
            webhooks: webhooks_of_all(
                &releases,
                &own_id,
                own_webhooks,
                &stored.webhooks,
                &platform,
            ),
            annotation: json!(releases).to_string(),
        }
    }

    /// Notes the count of each release, and removes the other releases whose count stands still.
    fn remove_stopped(&mut self, releases: &mut Vec<Release>, own_id: &str) {
        let now = Instant::now();
        if self.last_round.is_some_and(|last_round| now - last_round > LONGEST_GAP) {
            self.observed.clear();
        }
        self.last_round = Some(now);

        let mut observed = HashMap::new();
        for Release { id, count, .. } in releases.iter() {
            let since = match self.observed.get(id) {
                Some(earlier) if earlier.count == *count => earlier.since,
                // The release is new or has counted up, so it is running: restart the wait.
                _ => now,
            };
            observed.insert(id.clone(), ObservedCount { count: *count, since });
        }
        releases.retain(|release| {
            release.id == own_id || now - observed[&release.id].since < STOPPED_AFTER
        });
        self.observed = observed;
    }
}

/// Reads the list of releases. A malformed annotation counts as an empty list, and this round then
/// overwrites the annotation.
fn parse_annotation(annotation: &str) -> Vec<Release> {
    if annotation.is_empty() {
        return Vec::new();
    }
    serde_json::from_str(annotation).unwrap_or_else(|error| {
        tracing::warn!("replacing a webhook configuration's malformed list of releases: {error}");
        Vec::new()
    })
}

/// A digest of a release's webhooks. The `caBundle` is left out, because it changes within one
/// release whenever a certificate is renewed.
fn release_id(webhooks: &[Value]) -> String {
    let mut webhooks = webhooks.to_vec();
    for webhook in &mut webhooks {
        webhook["clientConfig"]["caBundle"] = Value::Null;
    }
    DigestKey::default().salted("").of(Some(&webhooks.into())).to_hex()
}

/// The webhooks of all `releases`, with those of the newest release first. If several releases have
/// a webhook of the same name, the newest release decides what that webhook looks like.
fn webhooks_of_all(
    releases: &[Release],
    own_id: &str,
    own_webhooks: &[Value],
    stored: &[Value],
    platform: &PlatformExclusions,
) -> Vec<Value> {
    let mut merged = Vec::new();
    for release in releases.iter().rev() {
        for name in &release.webhooks {
            if find(&merged, name).is_some() {
                continue;
            }
            match (find(own_webhooks, name), find(stored, name)) {
                (Some(own), Some(stored)) if release.id == own_id => {
                    merged.push(platform.copy_into(own, stored));
                }
                // Another release's webhook is known only from the stored list.
                (_, Some(stored)) => merged.push(stored.clone()),
                (Some(own), None) => merged.push(own.clone()),
                // Somebody has deleted another release's webhook. That release will restore it.
                (None, None) => {}
            }
        }
    }
    merged
}

fn name_of(webhook: &Value) -> Option<&str> {
    webhook["name"].as_str()
}

fn find<'a>(webhooks: &'a [Value], name: &str) -> Option<&'a Value> {
    webhooks.iter().find(|webhook| name_of(webhook) == Some(name))
}

/// Recognises the exclusions that the cluster's platform has added to our webhooks.
///
/// AKS, for example, adds requirements to each `namespaceSelector` that exclude its own namespaces.
/// If we removed those, the platform would add them again, without end.
struct PlatformExclusions {
    /// The exclusions that came from a release's flags, and so not from the platform.
    exclusions_of_releases: Vec<LabelSelectorRequirement>,
    /// Whether a release has joined or left the list in this round.
    releases_changed: bool,
}

impl PlatformExclusions {
    /// Whether the platform has added this stored requirement, so that the requirement must stay.
    fn includes(&self, requirement: &LabelSelectorRequirement) -> bool {
        if !is_exclusion(requirement) || self.exclusions_of_releases.contains(requirement) {
            return false;
        }
        // The annotation does not list exclusions by name, such as that of `kube-system`. So such
        // an exclusion may be from another release or from the platform, and is removed whenever
        // the releases change. If the platform had added the exclusion, the platform adds it again,
        // and later rounds keep it.
        let may_be_from_a_release = is_by_name(requirement) && self.releases_changed;
        !may_be_from_a_release
    }

    /// Returns this release's `own` webhook, with the platform's exclusions from its `stored`
    /// version. The requirements keep their stored order, so that the order alone never causes a
    /// write.
    fn copy_into(&self, own: &Value, stored: &Value) -> Value {
        let own_requirements = namespace_requirements(own);
        let stored = namespace_requirements(stored);
        let mut requirements: Vec<_> = stored
            .iter()
            .filter(|requirement| {
                own_requirements.contains(requirement) || self.includes(requirement)
            })
            .collect();
        requirements
            .extend(own_requirements.iter().filter(|requirement| !stored.contains(requirement)));

        let mut webhook = own.clone();
        if !requirements.is_empty() {
            webhook["namespaceSelector"]["matchExpressions"] = json!(requirements);
        }
        webhook
    }
}

/// The `matchExpressions` of a webhook's `namespaceSelector`. They are absent or valid, because the
/// webhook comes from our own code or from the API server.
fn namespace_requirements(webhook: &Value) -> Vec<LabelSelectorRequirement> {
    Vec::deserialize(&webhook["namespaceSelector"]["matchExpressions"]).unwrap_or_default()
}

fn is_exclusion(requirement: &LabelSelectorRequirement) -> bool {
    matches!(requirement.operator.as_str(), "NotIn" | "DoesNotExist")
}

/// Whether the requirement selects namespaces by their names.
fn is_by_name(requirement: &LabelSelectorRequirement) -> bool {
    requirement.key == NAMESPACE_NAME_LABEL
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    struct Replica {
        webhooks: Vec<Value>,
        releases: Releases,
        dropped: DroppedWebhooks,
    }

    impl Replica {
        /// Each webhook has a field `by`, which shows which release has written it.
        fn new(release: u8, names: [&str; 2]) -> Self {
            let webhooks = names.map(|name| json!({"name": name, "by": release})).into();
            Self { webhooks, releases: Releases::default(), dropped: DroppedWebhooks::default() }
        }

        fn round(&mut self, stored: &mut WebhookList) {
            *stored = self.releases.merge(stored, &self.webhooks, &self.dropped);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn two_releases_keep_one_list_until_one_falls_silent() {
        let mut old = Replica::new(0, ["old", "both"]);
        let mut new = Replica::new(1, ["both", "new"]);
        let mut stored = WebhookList::default();
        old.round(&mut stored);

        let of_both = [
            json!({"name": "both", "by": 1}),
            json!({"name": "new", "by": 1}),
            json!({"name": "old", "by": 0}),
        ];
        for _ in 0..5 {
            for replica in [&mut new, &mut old] {
                replica.round(&mut stored);
                assert_eq!(stored.webhooks, of_both);
                advance(Duration::from_secs(3)).await;
            }
        }
        assert!(new.dropped.contains("old"));
        assert!(old.dropped.0.lock().is_empty());

        // The new release is rolled back, and the API server is out of reach for a while.
        old.round(&mut stored);
        advance(STOPPED_AFTER).await;
        for _ in 0..3 {
            old.round(&mut stored);
            assert_eq!(stored.webhooks.len(), 3, "an outage is no silence");
            advance(STOPPED_AFTER / 3).await;
        }
        old.round(&mut stored);
        assert_eq!(stored.webhooks, old.webhooks);

        let alone = stored.clone();
        old.round(&mut stored);
        assert_eq!(stored, alone);
    }
}
