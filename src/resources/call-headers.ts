// Headers of a call to a function that gateway and client agree on.

/** Set on Weft's own errors, which a function therefore cannot imitate. */
export const ERROR_HEADER = 'weft-error';
/** A caller may choose it. It is on every answer to a call that the gateway has admitted, and so may have passed on. */
export const REQUEST_ID_HEADER = 'weft-request-id';
