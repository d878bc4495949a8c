//! Walks the leaves of a JSON tree.
//!
//! A *leaf* is a value that a path of keys cannot go into: a scalar, a list or an empty map. Merge
//! patches and field paths see an object in the same way, since they treat a list as one value.

use serde_json::Value;

/// Calls `visit` with the path and the value of each leaf of `root`. For `{"a": {"b": [1]}}` that
/// is one call, with `["a", "b"]` and `[1]`. If `root` is a leaf itself, its path is empty.
///
/// All calls borrow one buffer for the path, so the walk copies no key.
pub(crate) fn for_each_leaf<'a>(root: &'a Value, mut visit: impl FnMut(&[&'a str], &'a Value)) {
    walk(root, &mut Vec::new(), &mut visit);
}

fn walk<'a>(
    value: &'a Value,
    path: &mut Vec<&'a str>,
    visit: &mut dyn FnMut(&[&'a str], &'a Value),
) {
    match value {
        Value::Object(members) if !members.is_empty() => {
            for (key, member) in members {
                path.push(key);
                walk(member, path, visit);
                path.pop();
            }
        }
        leaf => visit(path, leaf),
    }
}

/// The value at `path` in `root`, if there is one.
pub(crate) fn value_at<'a>(root: &'a Value, path: &[impl AsRef<str>]) -> Option<&'a Value> {
    let mut value = root;
    for key in path {
        value = value.get(key.as_ref())?;
    }
    Some(value)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn scalars_lists_and_empty_maps_are_leaves() {
        let root = json!({"a": {"b": [{"c": 1}], "d": {}}, "e": null});
        let mut found = Vec::new();
        for_each_leaf(&root, |path, leaf| {
            assert_eq!(value_at(&root, path), Some(leaf));
            found.push(path.join("."));
        });
        assert_eq!(found, ["a.b", "a.d", "e"]);
    }
}
