//! Holds the children against their parents.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;

use super::judge::Offence;

/// A ConfigMap's name is its parent's UID and size. `forced` are the parents that a person freed.
pub fn judge(
    volumes: &[Value],
    maps: &[Value],
    secrets: &[Value],
    forced: &HashSet<String>,
) -> Vec<(Offence, String)> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let mut by_parent: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for map in maps {
        if let Some((parent, _)) = text(&map["metadata"]["name"]).split_once('.') {
            by_parent.entry(parent.to_owned()).or_default().push(text(&map["data"]["size"]));
        }
    }
    let mut findings = Vec::new();
    for volume in volumes {
        let metadata = &volume["metadata"];
        let (name, size) = (&metadata["name"], volume["spec"]["size"].to_string());
        let sizes = by_parent.remove(&text(&metadata["uid"])).unwrap_or_default();
        if metadata["deletionTimestamp"].is_string() {
            continue;
        }
        let is_its = |secret: &Value| {
            secret["metadata"]["name"] == *name
                && secret["metadata"]["labels"]["soak.example.com/parent-uid"] == metadata["uid"]
                && secret["data"]["password"] == volume["status"]["password"]
        };
        let has_secret = secrets.iter().any(is_its);
        if !sizes.contains(&size) || !has_secret {
            let evidence = format!(
                "{name} of size {size} has ConfigMaps for {sizes:?}; its Secret is right: \
                 {has_secret}"
            );
            findings.push((Offence::LostChild, evidence));
        }
        if sizes.len() > 1 {
            findings.push((Offence::DoubledChild, format!("{name} has ConfigMaps for {sizes:?}")));
        }
    }
    let orphans = by_parent.keys().filter(|parent| !forced.contains(*parent));
    findings.extend(orphans.map(|parent| {
        (Offence::OrphanedChild, format!("{parent} is gone, and its ConfigMap is not"))
    }));
    findings
}
