//! Reads each user's requests from the API server's audit log.
//!
//! A test can then assert what an operator has asked of the server, such as that it made no write.
//! The log is the server's own account, so it has every request, whichever client sent it.

use std::{
    fs::File,
    io::{BufRead, BufReader, Seek, SeekFrom},
    path::Path,
    time::SystemTime,
};

use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;

/// The API server's audit policy. It logs each request when the reply is sent, without the bodies.
/// It leaves out the administrator and the server's own components, which are `system:masters`.
pub(crate) const POLICY: &str = r#"{
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "userGroups": ["system:masters"]},
        {"level": "Metadata"}
    ]
}"#;

/// One request, as the API server's audit log has it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Audited {
    /// The name of the user who made the request.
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
    /// Whether the request asked to change something that is stored.
    pub fn is_write(&self) -> bool {
        let is_read = matches!(self.verb.as_str(), "get" | "list" | "watch");
        // A review, such as a SelfSubjectAccessReview, is a `create` that stores nothing.
        let is_review = self.resource.ends_with("reviews");
        !is_read && !is_review
    }
}

/// The part of an audit log that has been read so far. `ControlPlane::requests_by` reads on from
/// there each time that a test asks.
#[derive(Default)]
pub(crate) struct AuditLog {
    bytes_read: u64,
    /// The requests of all users, oldest first.
    pub(crate) requests: Vec<Audited>,
}

impl AuditLog {
    /// Reads the lines that the server has added to the file since the last call.
    pub(crate) fn catch_up(&mut self, path: &Path) -> std::io::Result<()> {
        let mut file = BufReader::new(File::open(path)?);
        file.seek(SeekFrom::Start(self.bytes_read))?;
        let mut line = String::new();
        // A line with no line break is still being written. The next call reads it again.
        while file.read_line(&mut line)? > 0 && line.ends_with('\n') {
            self.bytes_read += line.len() as u64;
            if let Some(request) = parse(&line) {
                self.requests.push(request);
            }
            line.clear();
        }
        Ok(())
    }
}

/// One line of the log: an `Event` of `audit.k8s.io/v1`, for which k8s-openapi has no type.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    stage: String,
    stage_timestamp: String,
    verb: String,
    #[serde(rename = "requestURI")]
    request_uri: String,
    #[serde(default)]
    user: UserInfo,
    /// Absent if the request is for no resource, as in discovery.
    #[serde(default)]
    object_ref: ObjectRef,
    response_status: ResponseStatus,
}

#[derive(Default, Deserialize)]
struct UserInfo {
    /// Absent if the server did not accept the credentials.
    #[serde(default)]
    username: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ObjectRef {
    resource: String,
    subresource: Option<String>,
    name: String,
}

#[derive(Deserialize)]
struct ResponseStatus {
    code: u16,
}

/// The request that one line of the log describes. `None` for a line that repeats a request, has no
/// reply, or was cut off when the server was killed.
fn parse(line: &str) -> Option<Audited> {
    let entry: Entry = serde_json::from_str(line).ok()?;
    let code = entry.response_status.code;
    // An accepted watch is logged when it starts and again when it ends. Count only its start.
    if entry.verb == "watch" && code == 200 && entry.stage != "ResponseStarted" {
        return None;
    }
    let ObjectRef { resource, subresource, name } = entry.object_ref;
    let resource = match subresource {
        Some(subresource) => format!("{resource}/{subresource}"),
        None => resource,
    };
    let time: Timestamp = entry.stage_timestamp.parse().ok()?;
    Some(Audited {
        user: entry.user.username,
        verb: entry.verb,
        resource,
        name,
        uri: entry.request_uri,
        code,
        time: time.into(),
    })
}
