//! Whether a child is as its handler wants it, without asking the server.

use serde_json::Value;

use crate::{json::patch, object::Object};

/// A hash of a child without its metadata and status.
pub fn body_fingerprint(child: &Object) -> u64 {
    child.fingerprint(|_| false)
}

/// A hash of all of a child that decides whether it is right.
pub fn state_fingerprint(child: &Object) -> u64 {
    child.fingerprint(|key| key != b"resourceVersion")
}

/// Whether applying `wanted` would change nothing outside the metadata.
///
/// `applied` is the [`body_fingerprint`] after our last apply of the same value. It is preferred,
/// since defaults and webhooks alter what is stored. `managers` are the `managedFields` entries of
/// others.
pub fn has_body_of(
    wanted: &Value,
    child: &Object,
    applied: Option<u64>,
    managers: &[Value],
) -> bool {
    match applied {
        Some(applied) => applied == body_fingerprint(child),
        None => {
            body_difference(wanted, child).is_none()
                && taken_field(wanted, child, managers).is_none()
        }
    }
}

/// Whether `child` has all of the metadata in `wanted`.
pub fn has_metadata_of(wanted: &Value, child: &Object) -> bool {
    metadata_difference(wanted, child).is_none()
}

/// A field that is not as we set it.
#[derive(Clone, Debug, PartialEq)]
pub struct Drift {
    /// Such as `spec.replicas`.
    pub field: String,
    /// Who set it last. Nobody is on record for a field that was removed.
    pub manager: Option<String>,
}

/// The first such field.
pub fn drift(wanted: &Value, child: &Object, managers: &[Value]) -> Option<Drift> {
    taken_field(wanted, child, managers).or_else(|| {
        let field =
            metadata_difference(wanted, child).or_else(|| body_difference(wanted, child))?;
        Some(Drift { field, manager: None })
    })
}

fn metadata_difference(wanted: &Value, child: &Object) -> Option<String> {
    patch::members(&wanted["metadata"]).find_map(|(key, ours)| {
        let stored = child.meta(key);
        let is_listed = |entry| {
            stored.as_array().into_iter().flatten().any(|present| covers(present, entry, false))
        };
        let holds = match ours {
            // Others add their own entries to these lists.
            Value::Array(ours) => ours.iter().all(is_listed),
            Value::Object(ours) => ours.iter().all(|(key, value)| stored[key] == *value),
            _ => ours == stored,
        };
        (!holds).then(|| format!("metadata.{key}"))
    })
}

fn body_difference(wanted: &Value, child: &Object) -> Option<String> {
    let mut body = patch::members(wanted).filter(|(key, _)| *key != "metadata");
    body.find_map(|(key, ours)| {
        Some(format!("{key}{}", difference(child.part(key).unwrap_or(&Value::Null), ours, false)?))
    })
}

fn covers(stored: &Value, ours: &Value, is_quantity: bool) -> bool {
    difference(stored, ours, is_quantity).is_none()
}

fn holds_quantities(key: &str) -> bool {
    ["requests", "limits", "hard", "capacity"].contains(&key)
}

/// The path to the first value of `ours` that `stored` lacks. `stored` may have more, such as
/// defaults.
fn difference(stored: &Value, ours: &Value, is_quantity: bool) -> Option<String> {
    let is_same = match (stored, ours) {
        (Value::Null, _) => {
            patch::is_zero(ours) && ours.as_object().is_none_or(|map| map.is_empty())
        }
        (Value::Object(_), Value::Object(members)) => {
            return members.iter().find_map(|(key, member)| {
                let below = difference(&stored[key], member, is_quantity || holds_quantities(key))?;
                Some(format!(".{key}{below}"))
            });
        }
        (Value::Array(stored), Value::Array(ours)) if stored.len() == ours.len() => {
            let mut pairs = stored.iter().zip(ours).enumerate();
            return pairs.find_map(|(index, (stored, ours))| {
                Some(format!("[{index}]{}", difference(stored, ours, false)?))
            });
        }
        _ if patch::same(stored, ours) => true,
        _ => is_quantity && quantity(stored).is_some_and(|stored| Some(stored) == quantity(ours)),
    };
    (!is_same).then(String::new)
}

/// A field that we set, and that another manager holds with another value.
///
/// A key that was added to an atomic map, such as a selector, looks like a default. It shows only
/// in that the whole map now belongs to whoever added it.
fn taken_field(wanted: &Value, child: &Object, managers: &[Value]) -> Option<Drift> {
    managers.iter().find_map(|entry| {
        let field = taken(&entry["fieldsV1"], wanted, child.value(), false)?;
        Some(Drift {
            field: field.trim_start_matches('.').into(),
            manager: entry["manager"].as_str().map(Into::into),
        })
    })
}

fn taken(owned: &Value, ours: &Value, stored: &Value, is_quantity: bool) -> Option<String> {
    if owned.as_object()?.is_empty() {
        return (!covers(stored, ours, is_quantity) || !covers(ours, stored, is_quantity))
            .then(String::new);
    }
    patch::members(owned).find_map(|(element, below)| {
        if let Some(key) = element.strip_prefix("f:") {
            let path =
                taken(below, ours.get(key)?, &stored[key], is_quantity || holds_quantities(key))?;
            return Some(format!(".{key}{path}"));
        }
        let keys = crate::json::parse(element.strip_prefix("k:")?)?;
        // Our item may leave a key, such as a port's protocol, to its default.
        let has_keys = |item: &Value| {
            patch::members(&keys).all(|(key, value)| item.get(key).is_none_or(|own| own == value))
        };
        let index = ours.as_array()?.iter().position(has_keys)?;
        let path = taken(
            below,
            &ours[index],
            stored.as_array()?.iter().find(|item| has_keys(item))?,
            false,
        )?;
        Some(format!("[{index}]{path}"))
    })
}

/// In thousandths. The server rewrites `0.5` as `500m`, and `1024Mi` as `1Gi`.
fn quantity(value: &Value) -> Option<i128> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let letters = ["m", "", "K", "M", "G", "T", "P"];
    let power =
        |letter: &str| letters.iter().position(|known| *known == letter).map(|at| at as i32 - 1);
    let scale = match suffix.strip_suffix('i') {
        Some(letter) => 1024_f64.powi(power(letter)?),
        None => 1000_f64.powi(power(if suffix == "k" { "K" } else { suffix })?),
    };
    Some((number.parse::<f64>().ok()? * scale * 1000.0).round() as i128)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn is_right(wanted: &Value, child: &Object, applied: Option<u64>) -> bool {
        has_metadata_of(wanted, child) && has_body_of(wanted, child, applied, &[])
    }

    #[test]
    fn defaults_and_respellings_are_no_drift_but_edits_are() {
        let wanted = json!({"metadata": {"name": "a"}, "spec": {"paused": false, "list": [{"limits": {"cpu": "0.5", "memory": "1024Mi"}}]}});
        let item = json!({"defaulted": 1, "limits": {"cpu": "500m", "memory": "1Gi"}});
        let stored =
            |spec| Object::from(json!({"metadata": {"name": "a", "uid": "u"}, "spec": spec}));
        assert!(is_right(&wanted, &stored(json!({"list": [item], "other": 2})), None));
        assert!(!is_right(&wanted, &stored(json!({"list": [item], "paused": true})), None));
        assert!(!is_right(&wanted, &stored(json!({"list": [item, item]})), None));
        assert!(!is_right(
            &wanted,
            &stored(json!({"list": [{"limits": {"cpu": "1", "memory": "1Gi"}}]})),
            None
        ));

        let injected = stored(json!({"list": [item, "sidecar"]}));
        assert!(is_right(&wanted, &injected, Some(body_fingerprint(&injected))));
    }

    #[test]
    fn an_addition_is_drift_only_where_its_manager_took_our_field() {
        let wanted =
            json!({"spec": {"selector": {"a": "1"}, "env": [{"name": "A", "value": "1"}]}});
        let stored = json!({"spec": {"selector": {"a": "1", "b": "2"}, "env": [{"name": "A", "value": "1"}], "replicas": 3}});
        let found = |stored: &Value, owned| {
            drift(
                &wanted,
                &stored.clone().into(),
                &[json!({"manager": "m", "fieldsV1": {"f:spec": owned}})],
            )
        };
        let by_m = |field: &str| Some(Drift { field: field.into(), manager: Some("m".into()) });
        assert_eq!(found(&stored, json!({"f:selector": {"f:b": {}}, "f:replicas": {}})), None);
        assert_eq!(found(&stored, json!({"f:selector": {}})), by_m("spec.selector"));

        let mut edited = stored;
        edited["spec"]["env"][0]["value"] = "2".into();
        assert_eq!(
            found(&edited, json!({"f:env": {r#"k:{"name":"A"}"#: {"f:value": {}}}})),
            by_m("spec.env[0].value")
        );
    }
}
