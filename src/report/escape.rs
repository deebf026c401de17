//! Users' text stays text, wherever it is shown.

/// Control characters and direction overrides could rewrite what a reader sees.
fn is_hidden(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{2028}' | '\u{2029}' | '\u{fffe}' | '\u{ffff}')
}

/// On one line.
pub fn terminal(text: &str) -> String {
    text.chars().map(|c| if is_hidden(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

pub fn terminal_lines(text: &str) -> String {
    text.split('\n').map(terminal).collect::<Vec<_>>().join("\n")
}

/// For HTML and XML, in elements and in quoted attributes.
pub fn markup(text: &str) -> String {
    terminal_lines(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\'', "&#39;")
}

/// A code span, inside which Markdown makes no link, mention or tag. It is safe in a table too.
pub fn markdown(text: &str) -> String {
    let text = terminal(text).replace('\\', "\u{29f5}").replace('|', "\\|");
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or(0) + 1);
    if fence.len() == 1 && !text.is_empty() { format!("`{text}`") } else { format!("{fence} {text} {fence}") }
}

/// A fenced block that nothing inside can close.
pub fn markdown_block(text: &str) -> String {
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
    format!("{fence}text\n{}\n{fence}\n", terminal_lines(text.trim_end()))
}
