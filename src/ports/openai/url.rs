//! A server's address. It goes into every report, so it may hold no secret.

use crate::error::{Result, refuse};

/// The address that the API's routes follow. No message repeats what was given, which may hold a key.
pub fn base_url(given: &str) -> Result<String> {
    let given = given.trim();
    let Some((scheme, rest)) = given.split_once("://").filter(|(scheme, rest)| {
        ["http", "https"].contains(&&*scheme.to_lowercase()) && !rest.is_empty() && !rest.starts_with('/')
    }) else {
        refuse!("--url must start with http:// or https:// and a host, as in http://127.0.0.1:8080/v1.");
    };
    if rest.contains(['@', '?', '#']) {
        refuse!(
            "--url is written into the report, so it may hold no password and no query. Put the key in \
             PARITY_API_KEY."
        );
    }
    if !rest.bytes().all(|byte| byte.is_ascii_graphic()) {
        refuse!("--url has a space or a character outside ASCII. Write it as a browser would send it.");
    }
    let rest = rest.trim_end_matches('/');
    // People paste a route's own address, or the server's bare one.
    let routes = ["/chat/completions", "/completions"];
    let base = routes.iter().find_map(|route| rest.strip_suffix(route)).unwrap_or(rest);
    let version = if rest.contains('/') { "" } else { "/v1" };
    Ok(format!("{}://{base}{version}", scheme.to_lowercase()))
}

#[cfg(test)]
mod tests {
    use super::base_url;

    #[test]
    fn an_address_is_the_same_however_it_was_pasted() {
        for given in [" HTTP://h:1/v1/ ", "http://h:1", "http://h:1/", "http://h:1/v1/chat/completions"] {
            assert_eq!(base_url(given).unwrap(), "http://h:1/v1");
        }
    }

    #[test]
    fn a_secret_is_refused_and_not_repeated() {
        for given in ["http://me:secret@h/v1", "http://h/v1?key=secret", "secret", "file:///secret"] {
            assert!(!base_url(given).unwrap_err().to_string().contains("secret"));
        }
    }
}
