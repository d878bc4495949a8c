//! Reads the objects of a YAML text as kubectl does, for `Harness::apply`.

use serde_json::Value;

use crate::{Error, error::Doing};

/// The objects of each document in `yaml`, checked and ready to be applied.
pub(super) fn objects(yaml: &str) -> Result<Vec<Value>, Error> {
    // kubectl reads YAML 1.1, in which a number with a leading zero is octal.
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(yaml, options).doing("read the YAML")?;
    let mut objects = Vec::new();
    for document in documents {
        // An empty document, as after a trailing `---`, is null.
        if !document.is_null() {
            add(&mut objects, document);
        }
    }
    for (index, object) in objects.iter_mut().enumerate() {
        prepare(object).doing(format_args!("apply object {} of the YAML", index + 1))?;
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

/// Checks that the object has an `apiVersion`, a `kind` and a usable name, and removes the metadata
/// that a server has set.
fn prepare(object: &mut Value) -> Result<(), String> {
    if !object.is_object() {
        return Err("it is no map; pass the text of a manifest, and not its path".into());
    }
    for field in ["apiVersion", "kind", "metadata.name"] {
        if !object.pointer(&format!("/{}", field.replace('.', "/"))).is_some_and(Value::is_string) {
            return Err(format!(
                "each object needs an apiVersion, a kind and a metadata.name, and its {field} is \
                 missing or no text; put a name such as 123 or n in quotes"
            ));
        }
    }
    let Some(metadata) = object["metadata"].as_object_mut() else { return Ok(()) };
    let name = &metadata["name"];
    if name.as_str().is_some_and(|name| name.is_empty() || name.contains(['/', ' ', '?', '%'])) {
        return Err(format!("{name} is not a valid name"));
    }
    // A file from `kubectl get -o yaml` has these fields, and the server would refuse to apply it.
    for field in ["uid", "resourceVersion", "managedFields"] {
        metadata.remove(field);
    }
    // `namespace: ""` means the same as no namespace.
    metadata.retain(|field, value| field != "namespace" || value != "");
    Ok(())
}
