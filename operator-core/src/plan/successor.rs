//! Works out the object that would replace a deleted one, for the command `plan`.
//!
//! The deletion was a dry run, so the name is still taken, and the server does not say what it would
//! make of the new object. Without the server's defaults, a dropped field cannot be told from a field
//! that was never set. So the new object is tried out under another name, as a *probe*.

use serde_json::Value;

/// The fields of a Service's spec that the server allocates. A dry run makes up their values.
const ALLOCATED: [&str; 3] = ["clusterIP", "clusterIPs", "healthCheckNodePort"];

/// The object that would follow `old`. `probe` is the server's reply to the probe of `body`.
pub fn successor(old: &Value, body: &Value, mut probe: Value) -> Value {
    // The server copies the name and the UID elsewhere, as into the labels of a Job's pods.
    for key in ["name", "uid"] {
        let probes = probe["metadata"][key].clone();
        if probes.is_string() {
            replace_all(&mut probe, &probes, &old["metadata"][key]);
        }
    }
    // A diff of the status would only say that the new object has none yet.
    copy_member(old, &mut probe, "status");
    if old["kind"] == "Service"
        && let Some(spec) = probe.get_mut("spec")
    {
        for key in ALLOCATED {
            copy_member(&body["spec"], spec, key);
        }
        if let Some(Value::Array(ports)) = spec.get_mut("ports") {
            for (index, port) in ports.iter_mut().enumerate() {
                copy_member(&body["spec"]["ports"][index], port, "nodePort");
            }
        }
    }
    probe
}

fn replace_all(value: &mut Value, from: &Value, to: &Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| replace_all(item, from, to)),
        Value::Object(map) => map.values_mut().for_each(|member| replace_all(member, from, to)),
        _ if value == from => value.clone_from(to),
        _ => {}
    }
}

fn copy_member(from: &Value, to: &mut Value, key: &str) {
    let Value::Object(members) = to else { return };
    match from.get(key) {
        Some(member) => members.insert(key.into(), member.clone()),
        None => members.remove(key),
    };
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nothing_that_is_the_probes_own_stays() {
        let service = |name: &str, spec: Value| {
            let metadata = json!({"name": name, "labels": {"of": name}});
            json!({"kind": "Service", "metadata": metadata, "spec": spec})
        };
        let ports = json!([{"nodePort": 30001}, {}]);
        let old = service("a", json!({"clusterIP": "10.0.0.7"}));
        let body = service("a", json!({"ports": ports}));
        let made_up = json!([{"nodePort": 30000}, {"nodePort": 30002}]);
        let probe = service("b", json!({"clusterIP": "10.0.0.0", "ports": made_up, "type": "T"}));
        let expected = service("a", json!({"ports": ports, "type": "T"}));
        assert_eq!(successor(&old, &body, probe), expected);
    }
}
