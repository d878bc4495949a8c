//! Reads each user's requests from the API server's audit log.

use std::{
    fs::File,
    io::{BufRead, BufReader, Seek, SeekFrom},
    path::Path,
    time::SystemTime,
};

use serde_json::Value;

pub(crate) const POLICY: &str = r#"{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [
    {"level": "None", "userGroups": ["system:masters"]},
    {"level": "Metadata"}
]}"#;

/// One request, as the API server's audit log has it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Audited {
    /// Who made it.
    pub user: String,
    /// Such as `list`, `watch` or `patch`.
    pub verb: String,
    /// Such as `pods` or `pods/status`; empty for discovery.
    pub resource: String,
    /// The object's name, if the request named one.
    pub name: String,
    /// The path and the query.
    pub uri: String,
    /// The HTTP code of the reply.
    pub code: u16,
    /// When the reply was sent.
    pub time: SystemTime,
}

impl Audited {
    /// Whether it asked to change something that is stored.
    pub fn is_write(&self) -> bool {
        !["get", "list", "watch"].contains(&&*self.verb) && !self.resource.ends_with("reviews")
    }
}

#[derive(Default)]
pub(crate) struct AuditLog {
    read: u64,
    pub(crate) requests: Vec<Audited>,
}

impl AuditLog {
    pub(crate) fn catch_up(&mut self, path: &Path) -> std::io::Result<()> {
        let mut file = BufReader::new(File::open(path)?);
        file.seek(SeekFrom::Start(self.read))?;
        let mut line = String::new();
        while file.read_line(&mut line)? > 0 && line.ends_with('\n') {
            self.read += line.len() as u64;
            self.requests.extend(serde_json::from_str(&line).ok().and_then(|entry| parse(&entry)));
            line.clear();
        }
        Ok(())
    }
}

fn parse(entry: &Value) -> Option<Audited> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let code = u16::try_from(entry["responseStatus"]["code"].as_u64()?).ok()?;
    // An accepted watch is logged when it starts and again when it ends.
    if entry["verb"] == "watch" && code == 200 && entry["stage"] != "ResponseStarted" {
        return None;
    }
    let target = &entry["objectRef"];
    let parts = [&target["resource"], &target["subresource"]];
    let resource = parts.into_iter().filter_map(Value::as_str).collect::<Vec<_>>().join("/");
    let user = text(&entry["user"]["username"]);
    let verb = text(&entry["verb"]);
    let name = text(&target["name"]);
    let uri = text(&entry["requestURI"]);
    let time =
        entry["stageTimestamp"].as_str()?.parse::<k8s_openapi::jiff::Timestamp>().ok()?.into();
    Some(Audited { user, verb, resource, name, uri, code, time })
}
