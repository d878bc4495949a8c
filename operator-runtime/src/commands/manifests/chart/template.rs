//! Turns an object into the text of a Helm template.
//!
//! Helm's actions, such as `{{ .Values.x }}`, are not YAML, so they cannot be put into an object
//! before it is printed. Instead the object gets a numbered placeholder for each action. After
//! printing, each line with a placeholder is rewritten:
//!
//! ```text
//! nodeSelector: TEMPLATE_SLOT_3     becomes     {{- with .Values.nodeSelector }}
//!                                               nodeSelector: {{ toJson . }}
//!                                               {{- end }}
//! ```
//!
//! Any other `{{`, for example in the description of a CRD's field, is escaped. Helm therefore runs
//! only the actions that the SDK has put in.

use serde_json::Value;

use crate::{Error, commands::manifests::yaml};

/// A made-up name that stands for the namespace in which the chart is installed.
pub(super) const RELEASE_NAMESPACE: &str = "the-release-namespace";
/// A made-up name that stands for each namespace in the value `watchNamespaces`.
pub(super) const WATCHED_NAMESPACE: &str = "each-watched-namespace";
/// A placeholder is this prefix and the index of its slot.
pub(super) const SLOT_PREFIX: &str = "TEMPLATE_SLOT_";

const RANGE_OVER_WATCHED: &str = "{{- range $namespace := .Values.watchNamespaces | uniq }}";
const END: &str = "{{- end }}";
/// Inside `with` and `range`, prints the current value. JSON is valid YAML and fits on one line.
const CURRENT_VALUE: &str = "{{ toJson . }}";

/// A place in an object that Helm fills in.
pub(super) enum Slot {
    /// One line of YAML with actions in it, which replaces the placeholder.
    Inline(String),
    /// A field that gets this value of the chart. The field is left out if the value is empty.
    With(&'static str),
    /// A list item that is repeated for each element of this value of the chart.
    Each(&'static str),
    /// A list item with this text, which is repeated for each watched namespace.
    EachWatched(String),
    /// A container's argument that gives the flag `name` this value of the chart. The argument is
    /// left out if the value is empty.
    Flag { name: &'static str, value: &'static str },
}

/// The slots of one object.
#[derive(Default)]
pub(super) struct Template {
    slots: Vec<Slot>,
}

/// Where a value is in the JSON around it. Only a list item can be repeated.
#[derive(Clone, Copy, PartialEq)]
enum Position {
    ListItem,
    Field,
}

impl Template {
    /// Adds a slot, and returns the placeholder to put into the object.
    pub(super) fn placeholder(&mut self, slot: Slot) -> Value {
        let index = self.slots.len();
        self.slots.push(slot);
        format!("{SLOT_PREFIX}{index}").into()
    }

    /// Prints the object, with actions in place of its placeholders and its made-up namespaces.
    pub(super) fn render(mut self, mut object: Value) -> Result<String, Error> {
        self.add_namespace_slots(&mut object, Position::Field);
        let text = escape_actions(&yaml(&object)?);
        Ok(text.split_terminator('\n').map(|line| self.render_line(line)).collect())
    }

    /// Replaces each string that contains a made-up namespace with a slot.
    fn add_namespace_slots(&mut self, value: &mut Value, position: Position) {
        match value {
            Value::Array(items) => {
                for item in items {
                    self.add_namespace_slots(item, Position::ListItem);
                }
            }
            Value::Object(fields) => {
                for field in fields.values_mut() {
                    self.add_namespace_slots(field, Position::Field);
                }
            }
            Value::String(text)
                if text.contains(RELEASE_NAMESPACE) || text.contains(WATCHED_NAMESPACE) =>
            {
                let repeats = position == Position::ListItem && text.contains(WATCHED_NAMESPACE);
                // The string keeps its JSON quotes. Without them, YAML would read a namespace named
                // `123` or `no` as a number or a boolean.
                let quoted = escape_actions(&value.to_string())
                    .replace(RELEASE_NAMESPACE, "{{ $.Release.Namespace }}")
                    .replace(WATCHED_NAMESPACE, "{{ $namespace }}");
                let slot = if repeats { Slot::EachWatched(quoted) } else { Slot::Inline(quoted) };
                *value = self.placeholder(slot);
            }
            _ => {}
        }
    }

    fn render_line(&self, line: &str) -> String {
        let Some((start, slot)) = self.split_at_placeholder(line) else {
            return format!("{line}\n");
        };
        match slot {
            Slot::Inline(text) => format!("{start}{text}\n"),
            Slot::With(value) => block(&["{{- with ", value, " }}"].concat(), start, CURRENT_VALUE),
            Slot::Each(list) => block(&["{{- range ", list, " }}"].concat(), start, CURRENT_VALUE),
            Slot::EachWatched(text) => block(RANGE_OVER_WATCHED, start, text),
            Slot::Flag { name, value } => {
                let argument = ["{{ print \"", name, "=\" . | toJson }}"].concat();
                block(&["{{- with .Values.", value, " }}"].concat(), start, &argument)
            }
        }
    }

    /// If a line ends in a placeholder, returns the text before the placeholder, and its slot.
    fn split_at_placeholder<'a>(&self, line: &'a str) -> Option<(&'a str, &Slot)> {
        let (start, index) = line.split_once(SLOT_PREFIX)?;
        let index: usize = index.parse().ok()?;
        Some((start, self.slots.get(index)?))
    }
}

/// Three lines with the same indentation: the `opening` action, `start` with `value`, and `end`.
/// `start` is an indented `key: ` or `- `.
fn block(opening: &str, start: &str, value: &str) -> String {
    let indent = &start[..start.len() - start.trim_start().len()];
    format!("{indent}{opening}\n{start}{value}\n{indent}{END}\n")
}

/// Repeats the template of a whole object for each watched namespace.
pub(super) fn for_each_watched(template: &str) -> String {
    format!("{RANGE_OVER_WATCHED}\n{template}{END}\n")
}

/// Makes Helm print each `{{` in the text, instead of starting an action there.
fn escape_actions(text: &str) -> String {
    text.replace("{{", r#"{{ "{{" }}"#)
}
