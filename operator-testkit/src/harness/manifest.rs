//! Reads the objects of a YAML text as kubectl does.

use serde_json::Value;

use crate::{Error, error::Doing};

pub(super) fn objects(yaml: &str) -> Result<Vec<Value>, Error> {
    // kubectl reads YAML 1.1, in which a number with a leading zero is octal.
    let options = serde_saphyr::options! { legacy_octal_numbers: true };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(yaml, options).doing("read the YAML")?;
    let mut objects = Vec::new();
    for document in documents {
        // An empty document, as after a trailing `---`, is null.
        if !document.is_null() {
            add(&mut objects, document);
        }
    }
    Ok(objects)
}

/// Adds an object, or the items of a list such as `kubectl get -o yaml` prints.
fn add(objects: &mut Vec<Value>, document: Value) {
    let item_kind = document["kind"].as_str().and_then(|kind| kind.strip_suffix("List"));
    let (Some(item_kind), Some(items)) = (item_kind, document["items"].as_array()) else {
        objects.push(document);
        return;
    };
    for mut item in items.iter().cloned() {
        // The server leaves these fields out of the items of a list such as a `PodList`.
        if let Some(fields) = item.as_object_mut() {
            fields.entry("apiVersion").or_insert(document["apiVersion"].clone());
            fields.entry("kind").or_insert(item_kind.into());
        }
        add(objects, item);
    }
}
