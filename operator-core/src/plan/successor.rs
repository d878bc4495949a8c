//! Works out the object that would replace a deleted one, for the command `plan`.
//!
//! Say a handler deletes an object and creates it again. The deletion was a dry run, so the name is
//! still taken, and the API server answers the creation with a conflict instead of the new object
//! with its defaults. Without those defaults, a diff cannot tell a dropped field from a field that
//! the server would fill in. So the creation is sent again as a dry run under a free name, which is
//! called the *probe*.

use serde_json::Value;

/// The fields of a Service's spec that the server allocates. A dry run makes up their values.
const ALLOCATED: [&str; 3] = ["clusterIP", "clusterIPs", "healthCheckNodePort"];

/// The object that would replace `old`. `body` is the object that the handler creates, and `probe`
/// is the server's reply to `body` under a free name.
pub fn successor(old: &Value, body: &Value, mut probe: Value) -> Value {
    // Put the old name and UID in place of the probe's, so that neither shows in the diff. The
    // server also copies them elsewhere, as into the labels of a Job's pods.
    for key in ["name", "uid"] {
        let value_in_probe = probe["metadata"][key].clone();
        if value_in_probe.is_string() {
            replace_all(&mut probe, &value_in_probe, &old["metadata"][key]);
        }
    }
    // Keep the old status. A diff of the status would only say that the new object has no status
    // yet.
    copy_member(old, &mut probe, "status");
    if old["kind"] == "Service"
        && let Some(spec) = probe.get_mut("spec")
    {
        // The dry run has made up addresses and node ports. Show only those that the handler has
        // set itself.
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

/// Copies the field `key`, or removes it from `to` if `from` lacks it.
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
