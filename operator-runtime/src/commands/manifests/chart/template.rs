//! Turns an object into a Helm template, in which only what we mark is not text.

use serde_json::Value;

use crate::{Error, commands::manifests::yaml};

/// The objects are generated with these for the namespaces, which a chart knows only when it is
/// installed.
pub(super) const RELEASE: &str = "the-release-namespace";
pub(super) const WATCHED: &str = "each-watched-namespace";

pub(super) const MARK: &str = "TEMPLATE_SLOT_";
pub(super) const EACH_WATCHED: &str = "{{- range $namespace := .Values.watchNamespaces | uniq }}";

/// What stands for a value of an object.
pub(super) enum Slot {
    /// YAML with actions in it, on one line.
    Inline(String),
    /// A member that is left out while this pipeline is empty.
    With(&'static str),
    /// An item of a list for each element of this pipeline.
    Each(&'static str),
    /// An item of a list for each watched namespace.
    EachWatched(String),
}

#[derive(Default)]
pub(super) struct Template(Vec<Slot>);

fn escaped(text: &str) -> String {
    text.replace("{{", r#"{{ "{{" }}"#)
}

impl Template {
    /// Returns what to put into the object.
    pub(super) fn slot(&mut self, slot: Slot) -> Value {
        self.0.push(slot);
        format!("{MARK}{}", self.0.len() - 1).into()
    }

    /// Puts a slot for each text that names a namespace. It is quoted, since a namespace may be
    /// called `123` or `no`.
    fn mark_namespaces(&mut self, value: &mut Value, is_item: bool) {
        match value {
            Value::Array(items) => {
                items.iter_mut().for_each(|item| self.mark_namespaces(item, true))
            }
            Value::Object(members) => {
                members.values_mut().for_each(|member| self.mark_namespaces(member, false))
            }
            Value::String(text) if text.contains(RELEASE) || text.contains(WATCHED) => {
                let is_repeated = is_item && text.contains(WATCHED);
                let quoted = escaped(&value.to_string())
                    .replace(RELEASE, "{{ $.Release.Namespace }}")
                    .replace(WATCHED, "{{ $namespace }}");
                *value = self.slot(if is_repeated {
                    Slot::EachWatched(quoted)
                } else {
                    Slot::Inline(quoted)
                });
            }
            _ => {}
        }
    }

    pub(super) fn render(mut self, mut object: Value) -> Result<String, Error> {
        self.mark_namespaces(&mut object, false);
        let line = |line: &str| {
            let marked = line.split_once(MARK).and_then(|(start, index)| {
                Some((start, self.0.get(index.parse::<usize>().ok()?)?))
            });
            let Some((start, slot)) = marked else { return format!("{line}\n") };
            let indent = &start[..start.len() - start.trim_start().len()];
            let block = |opening: &str, value: &str| {
                format!("{indent}{opening}\n{start}{value}\n{indent}{{{{- end }}}}\n")
            };
            match slot {
                Slot::Inline(text) => format!("{start}{text}\n"),
                Slot::With(pipeline) => {
                    block(&format!("{{{{- with {pipeline} }}}}"), "{{ toJson . }}")
                }
                Slot::Each(pipeline) => {
                    block(&format!("{{{{- range {pipeline} }}}}"), "{{ toJson . }}")
                }
                Slot::EachWatched(text) => block(EACH_WATCHED, text),
            }
        };
        Ok(escaped(&yaml(&object)?).split_terminator('\n').map(line).collect())
    }
}
