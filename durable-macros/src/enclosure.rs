//! Finding the block that an annotated function is in, in order to report it where it cannot work.
//!
//! An attribute is given only its own item. So this reads the source file, and goes by the indentation. It only ever chooses the
//! message for code that would not compile anyway, and where it cannot tell, the compiler reports that code in its own words.

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Enclosure {
    /// `impl Type`.
    Impl,
    /// `impl Trait for Type`, or a trait itself.
    Trait,
}

pub(crate) fn enclosure() -> Option<Enclosure> {
    let attribute = proc_macro::Span::call_site();
    let depth = attribute.column().checked_sub(1).filter(|depth| *depth > 0)?;
    let source = std::fs::read_to_string(attribute.local_file()?).ok()?;
    let mut lines: Vec<&str> = source.lines().take(attribute.line()).collect();
    // The lines of a doctest are not numbered as those of its file are.
    lines.pop().filter(|own| indentation(own) == depth && own.trim_start().starts_with("#["))?;
    let is_header = |line: &&str| {
        let text = line.trim();
        indentation(line) < depth && !["", "{", "where"].contains(&text) && !text.starts_with("//")
    };
    let header = lines.into_iter().rfind(is_header).filter(|header| !header.contains(['}', ';']))?;
    let mut words =
        header.split([' ', '\t', '<']).skip_while(|word| ["", "unsafe"].contains(word) || word.starts_with("pub"));
    match words.next()? {
        "trait" => Some(Enclosure::Trait),
        "impl" if header.contains(" for ") && !header.contains(" where ") => Some(Enclosure::Trait),
        "impl" => Some(Enclosure::Impl),
        _ => None,
    }
}

fn indentation(line: &str) -> usize {
    line.len() - line.trim_start().len()
}
