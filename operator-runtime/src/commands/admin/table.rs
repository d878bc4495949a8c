//! Prints rows in aligned columns, as `kubectl get` does.

/// No column is padded to more than this. A longer cell is not truncated; it shifts the rest of its
/// own row.
const MAX_COLUMN_WIDTH: usize = 100;

/// The header and the rows, with a line for each.
pub(crate) fn render<const N: usize>(header: [&str; N], mut rows: Vec<[String; N]>) -> String {
    rows.insert(0, header.map(str::to_owned));

    let mut widths = [0; N];
    for row in &mut rows {
        for (column, cell) in row.iter_mut().enumerate() {
            *cell = printable(cell);
            let width = cell.chars().count().min(MAX_COLUMN_WIDTH);
            widths[column] = widths[column].max(width);
        }
    }

    let mut text = String::new();
    for row in &rows {
        let mut line = String::new();
        for (cell, width) in row.iter().zip(widths) {
            line += &format!("{cell:width$}   ");
        }
        text += line.trim_end();
        text.push('\n');
    }
    text
}

fn printable(cell: &str) -> String {
    if cell.is_empty() {
        return "-".into();
    }
    // Error text from a cluster may contain newlines and terminal escapes.
    cell.replace(char::is_control, " ")
}
