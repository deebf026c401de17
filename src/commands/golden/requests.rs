//! The requests that goldens are recorded for.

use std::collections::BTreeMap;

use crate::plan::Case;
use crate::plan::request::Request;

/// Each distinct request once, by its digest, with a name for its file.
pub fn distinct_requests(cases: &[Case]) -> BTreeMap<String, (String, &Request)> {
    let named = cases.iter().rev().flat_map(|case| {
        case.requests.iter().rev().map(|part| (format!("{}{}", case.name, part.suffix()), &part.request))
    });
    named.map(|(name, request)| (request.digest(), (name, request))).collect()
}
