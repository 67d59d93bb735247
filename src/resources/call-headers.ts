// Headers of a call to a function that gateway and client agree on.

/** Set on Weft's own errors, which a function therefore cannot imitate. */
export const ERROR_HEADER = 'weft-error';
/** A caller may choose it. A function's answer has it only if the gateway has admitted the call, and so may have passed it on. */
export const REQUEST_ID_HEADER = 'weft-request-id';
