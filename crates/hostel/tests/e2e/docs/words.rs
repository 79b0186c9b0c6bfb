//! Enough of the shell's syntax to find the commands of a line without running it.

/// Each command's program and arguments, without quotes, comments, redirections, variables' settings or `sudo`.
pub fn commands(line: &str) -> Vec<Vec<String>> {
    let mut commands = vec![Vec::new()];
    let (mut word, mut quote, mut redirected) = (String::new(), None, false);
    for c in line.chars().chain([' ']) {
        match (quote, c) {
            (Some(open), _) if c == open => quote = None,
            (None, '\'' | '"') => quote = Some(c),
            (None, '#') if word.is_empty() => break,
            (None, '<' | '>') => {
                word.clear();
                redirected = true;
            }
            (None, ' ' | '|' | '&' | ';' | '(' | ')') => {
                let word = std::mem::take(&mut word);
                if !word.is_empty() && !std::mem::take(&mut redirected) {
                    commands.last_mut().unwrap().push(word);
                }
                if c != ' ' {
                    redirected = false;
                    commands.push(Vec::new());
                }
            }
            _ => word.push(c),
        }
    }
    let commands = commands.iter().map(|words| unwrapped(words).to_vec());
    commands.filter(|words| !words.is_empty()).collect()
}

fn unwrapped(words: &[String]) -> &[String] {
    match words {
        [first, rest @ ..] if first == "sudo" || first.contains('=') => unwrapped(rest),
        [first, _machine, rest @ ..] if first == "ssh" => unwrapped(rest),
        _ => words,
    }
}

pub fn is_hostel(program: &str) -> bool {
    program.rsplit('/').next() == Some("hostel")
}

#[test]
fn commands_are_found_wherever_a_shell_would_run_them() {
    for (line, expected) in [
        ("(umask 077; a b > c) # d | e", "umask,077 a,b"),
        ("source <(a 'b; #c')", "source a,b; #c"),
        ("X=1 a 2>log | ssh there sudo b - && c", "a b,- c"),
    ] {
        let found: Vec<_> = commands(line).iter().map(|it| it.join(",")).collect();
        assert_eq!(found.join(" "), expected);
    }
}
